//! What `devsan doctor` says of each runtime.

use std::path::Path;

use crate::installed::User;
use crate::support::{self, Run};

#[test]
fn doctor_proves_every_stack() {
    for stack in support::stacks()
        .iter()
        .filter_map(|stack| support::stack(&stack.name))
    {
        let outcome = stack.devsan().arg("doctor").run();
        let title = match &*stack.api {
            "ze" => "Level Zero".into(),
            api => api.to_uppercase(),
        };
        let lines = outcome
            .assert_exit(0)
            .stdout
            .lines()
            .skip_while(|line| *line != title)
            .skip(1);
        let section = lines
            .take_while(|line| line.starts_with(' '))
            .collect::<String>();
        let guard_pages = match &*stack.name {
            "rocr-5" | "hip-5" | "ze-intel" => "tried on device 0: the buffer did not get one",
            "ze-intel-pvc" => "could not be tried on device 0: ",
            _ => "ok: a read of a guard page faults on device 0",
        };
        for expected in [
            guard_pages,
            "device 0: ",
            "ok: a planted out-of-bounds-copy",
            "ok: a planted buffer-overflow",
            "ok: a planted double-free",
            "ok: a planted leak",
        ] {
            assert!(
                section.contains(expected),
                "{}: no {expected:?}\n{outcome}",
                stack.name
            );
        }
    }
}

#[test]
fn doctor_does_not_vouch_for_a_gpu_that_swallows_faults() {
    let Some(stack) = support::stack("ze-1.33") else {
        return;
    };
    let outcome = stack
        .devsan()
        .arg("doctor")
        .env("SIM_ARCHITECTURE", "12")
        .run();
    let said = &outcome.assert_exit(0).stdout;
    assert!(
        said.contains("did not fault on device 0") && !said.contains("page faults"),
        "{outcome}"
    );
}

#[test]
fn doctor_names_the_error_of_each_runtime_that_has_no_device() {
    let Some(user) = User::new() else { return };
    let outcome = user.run(
        r#"echo 'int cuInit(void) { return 100; }
        int cuGetErrorName(int code, char **name) { *name = code == 100 ? "CUDA_ERROR_NO_DEVICE" : 0; return 0; }' |
            cc -shared -fPIC -xc - -o libcuda.so.1
        LD_LIBRARY_PATH=$PWD ZE_ENABLE_ALT_DRIVERS=$PWD/none devsan doctor"#,
    );
    let mut expected = vec![
        "zeInit returned ZE_RESULT_ERROR_UNINITIALIZED (0x78000001)",
        "cuInit returned CUDA_ERROR_NO_DEVICE (0x64)",
    ];
    // AMD's runtimes start where there is such a GPU.
    if !Path::new("/dev/kfd").exists() {
        expected.push("hsa_init returned HSA_STATUS_ERROR_OUT_OF_RESOURCES (0x1008)");
        expected.push("hipGetDeviceCount returned hipErrorNoDevice (0x64)");
        outcome.assert_exit(24);
    }
    for error in expected {
        assert!(outcome.stdout.contains(error), "no {error:?}\n{outcome}");
    }
}

#[test]
fn doctor_makes_no_fault_on_a_gpu_that_is_shared_through_mps() {
    let Some(stack) = support::stack("cuda") else {
        return;
    };
    let outcome = stack.devsan().arg("doctor").env("SIM_MPS", "1").run();
    let said = &outcome.assert_exit(0).stdout;
    assert!(
        said.contains("could not be tried on device 0: the GPU is shared through MPS"),
        "{outcome}"
    );
}
