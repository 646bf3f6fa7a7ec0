//! SYCL kernels on each CPU engine: plain, checked, and built for Intel's sanitizer.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use crate::support::{self, Engine, Run};
use crate::{Target, row};

const SOURCE: &str = "fixtures/sycl/cost.cpp";

/// The seconds of each kernel.
fn times(command: &mut Command) -> BTreeMap<String, f64> {
    let outcome = command.run_for(Duration::from_secs(900));
    let lines = outcome
        .assert_exit(0)
        .stdout
        .lines()
        .filter_map(|line| line.split_once(' '));
    lines
        .map(|(name, seconds)| (name.into(), seconds.parse().unwrap()))
        .collect()
}

/// Their geometric mean, and each in words.
fn ratios(slow: &BTreeMap<String, f64>, plain: &BTreeMap<String, f64>) -> (f64, String) {
    let each = plain
        .iter()
        .map(|(name, seconds)| (name, slow[name] / seconds));
    let mean = each.clone().map(|(_, ratio)| ratio.ln()).sum::<f64>() / plain.len() as f64;
    (
        mean.exp(),
        Vec::from_iter(each.map(|(name, ratio)| format!("{name} {ratio:.1}"))).join(", "),
    )
}

fn measure() -> Option<()> {
    let program = support::compile_sycl(SOURCE, &["-O2"])?;
    for engine in [Engine::Intel, Engine::Pocl] {
        // The launcher only lends the plain run its simulated GPU.
        let plain = times(
            engine
                .run(&[], Some("dpcpp"), "env")?
                .args(["-u", "LD_PRELOAD"])
                .arg(&program),
        );
        let (mean, each) = ratios(
            &times(&mut engine.run(&[], Some("dpcpp"), &program)?),
            &plain,
        );
        row(
            &format!("checked SYCL kernels on {engine:?}"),
            "plain",
            &each,
            (mean, "× plain"),
            Target::AtMost(3.0),
        );
    }
    let (home, sanitized) = (
        support::dependency("dpcpp")?,
        support::compile_sycl(SOURCE, &["-O2", "-Xarch_device", "-fsanitize=address"])?,
    );
    let on_cpu = |program| {
        let mut command = Command::new(program);
        command
            .env("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")
            .env("OCL_ICD_VENDORS", home.join("etc/OpenCL/vendors"));
        times(command.env("LD_LIBRARY_PATH", home.join("lib")))
    };
    let (mean, each) = ratios(&on_cpu(sanitized), &on_cpu(program));
    row(
        "the same under Intel's sanitizer, on Intel's engine",
        "plain",
        &each,
        (mean, "× plain"),
        Target::None,
    );
    Some(())
}

pub fn kernels() {
    measure();
}
