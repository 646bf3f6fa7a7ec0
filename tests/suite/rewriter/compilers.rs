//! The rewriter on what real compilers write, and NVIDIA's assembler on what the rewriter writes.

use std::process::Command;

use devsan_instrument::ptx::{Module, code_in};
use devsan_instrument::{Coverage, Error, Rewritten};
use devsan_shadow::Pattern;

use super::ptx::properties;
use crate::support::{Run, Toolkit, repo};

impl Toolkit {
    /// Checks and assembles every kernel, with the tests for unwritten memory and without, and returns the sum of their coverage.
    fn assemble(&self, image: &[u8]) -> Coverage {
        let (code, mut all) = (code_in(image, 90).unwrap().text, Coverage::default());
        let (mut module, file) = (
            Module::parse(&code).unwrap(),
            self.folder.path().join("checked.ptx"),
        );
        for unwritten in [Some(Pattern::UNWRITTEN.0), None] {
            (module.unwritten, all) = (unwritten, Coverage::default());
            for kernel in module.kernels() {
                let Rewritten { code, checked } = module.instrument(kernel, Some(128)).unwrap();
                std::fs::write(&file, code).unwrap();
                self.build("ptxas", &file, "-arch=sm_90a -O1");
                all.checked += checked.coverage.checked;
                all.unchecked += checked.coverage.unchecked;
            }
        }
        assert!(all.checked > 0);
        all
    }
}

#[test]
fn every_access_of_nvccs_kernels_is_checked() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    // One of the kinds is a pointer from memory.
    for (source, unchecked) in [
        ("common.cu", 0),
        ("kinds.cu", 1),
        ("unwritten.cu", 0),
        ("hopper.cu", 0),
        ("library.cu", 0),
    ] {
        assert_eq!(
            toolkit
                .assemble(&toolkit.nvcc(source, "-arch=sm_90 -fatbin -lineinfo"))
                .unchecked,
            unchecked,
            "{source}"
        );
    }
}

#[test]
fn every_access_of_tritons_kernels_is_checked() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let mut python = Command::new(&toolkit.python);
    python
        .arg("-B")
        .arg(repo("fixtures/kernels/tiles.py"))
        .arg(toolkit.folder.path());
    python
        .env("TRITON_HOME", toolkit.folder.path())
        .run()
        .assert_exit(0);
    for kernel in ["add", "softmax", "gather", "product", "attention"] {
        let cubin =
            std::fs::read(toolkit.folder.path().join(kernel).with_extension("cubin")).unwrap();
        assert_eq!(toolkit.assemble(&cubin).unchecked, 0, "{kernel}");
    }
}

#[test]
fn a_build_for_a_debugger_is_checked_too() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let image = toolkit.nvcc("kinds.cu", "-arch=sm_90 -cubin -G");
    toolkit.assemble(&image);
    let code = code_in(&image, 90).unwrap().text;
    assert!(
        Module::parse(&code)
            .unwrap()
            .instrument("load", None)
            .unwrap()
            .checked
            .is_unoptimized
    );
}

#[test]
fn a_kernel_whose_copy_could_fail_is_refused() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let code = code_in(&toolkit.nvcc("refused.cu", "-arch=sm_90 -ptx"), 90)
        .unwrap()
        .text;
    let refusal = |kernel| {
        Module::parse(&code)
            .unwrap()
            .instrument(kernel, None)
            .unwrap_err()
    };
    assert_eq!(refusal("recursive").to_string(), "it is recursive");
    assert_eq!(
        refusal("indirect").to_string(),
        "it calls a function through a pointer"
    );
    assert!(
        refusal("chooser")
            .to_string()
            .starts_with("it takes the address of")
    );
    assert_eq!(
        refusal("curious").to_string(),
        "it asks where constant memory is"
    );
    assert!(
        refusal("inline_constant")
            .to_string()
            .starts_with("it declares a constant")
    );
    assert_eq!(refusal("absent"), Error::NoSuchKernel);
}

#[test]
fn the_code_that_is_found_is_that_which_the_gpu_runs() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let targets = |flags: &str| {
        let image = toolkit.nvcc("refused.cu", &format!("-fatbin {flags}"));
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let mut damaged = image[..random.usize(image.len() - 8..=image.len())].to_vec();
            let at = random.usize(..damaged.len());
            damaged[at] = random.u8(..);
            properties::check(&damaged);
        }
        [86, 90, 100].map(|gpu| {
            let code = code_in(&image, gpu)
                .map(|code| code.text)
                .unwrap_or_default();
            code.lines()
                .find_map(|line| line.strip_prefix(".target sm_"))
                .unwrap_or("none")
                .to_owned()
        })
    };
    for compression in ["none", "speed", "size"] {
        assert_eq!(
            targets(&format!("-arch=sm_80 --compress-mode={compression}")),
            ["80"; 3]
        );
    }
    assert_eq!(
        targets("-gencode=arch=compute_90a,code=[sm_90a,compute_90a]"),
        ["none", "90a", "none"]
    );
    let mixed = "-gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_90,code=sm_90";
    assert_eq!(targets(mixed), ["80", "none", "80"]);
    assert_eq!(targets(&format!("{mixed} -lineinfo")), ["80", "90", "80"]);
}

/// Each address is made of a float, so its check cannot come early.
#[test]
fn the_assembler_fuses_the_same_products_with_checks_as_without() {
    let Some(toolkit) = Toolkit::new() else {
        return;
    };
    let load = "cvt.rzi.s32.f32 %i, %a; mad.wide.s32 %at, %i, 4, %p; ld.global.f32 %c, [%at];";
    let store = |value| {
        format!(
            "cvt.rzi.s32.f32 %i, %d; mad.wide.s32 %at, %i, 4, %p; @%some st.global.f32 [%at], {value};"
        )
    };
    let shared = format!(
        "add.f32 %x, %m, %c; rsqrt.approx.ftz.f32 %x, %x; mul.f32 %y, %m, %c; {} {}",
        store("%x"),
        store("%y")
    );
    let (file, mut counts) = (toolkit.folder.path().join("fused.ptx"), Vec::new());
    let fused = |code: &str| {
        std::fs::write(&file, code).unwrap();
        toolkit.machine_code(&file).matches("FFMA").count()
    };
    for product in [
        "mul.f32 %m, %a, %b;",
        "div.full.f32 %m, %a, %b;",
        "div.full.f32 %m, %a, 0f42340000;",
    ] {
        for uses in [
            format!("{load} add.f32 %x, %m, %c; {}", store("%x")),
            shared.clone(),
        ] {
            let code = format!(
                ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry kernel(.param .u64 p) {{
                .reg .pred %some; .reg .b64 %p, %at; .reg .b32 %a, %b, %c, %d, %i, %m, %x, %y; ld.param.u64 %p, [p];
                ld.global.v4.f32 {{%a, %b, %c, %d}}, [%p]; mov.u32 %i, %tid.x; setp.lt.u32 %some, %i, 32; {product} {uses} ret; }}"
            );
            counts.push(fused(&code.replace(';', ";\n")));
            let code =
                code_in(&toolkit.build("ptxas", &file, "-arch=sm_90 -lineinfo"), 90).unwrap();
            let checked = Module::of(&code)
                .unwrap()
                .instrument("kernel", None)
                .unwrap();
            assert_eq!(
                Some(&fused(&checked.code)),
                counts.last(),
                "{product} {uses}"
            );
        }
    }
    assert!(counts.contains(&0) && counts.contains(&1));
}
