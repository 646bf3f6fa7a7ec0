//! The vendors' newest headers, which `fixtures/setup` installs, for the tests that compare with them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use regex_lite::Regex;

use super::Api;

pub struct Headers {
    /// The folders to search, as flags for the compiler.
    flags: Vec<String>,
    prelude: &'static str,
}

impl Headers {
    /// `None`, and loudly so, if they are not installed. In CI that is a failure.
    pub fn of(api: Api) -> Option<Self> {
        let script = r#"source "$0"; printf '%s\n' "$DEPS"/headers/usr/include "$CUDA_INCLUDE""#;
        let env = concat!(env!("CARGO_MANIFEST_DIR"), "/../../fixtures/env.sh");
        let folders = Command::new("bash")
            .args(["-c", script, env])
            .output()
            .unwrap()
            .stdout;
        let folders: Vec<_> = str::from_utf8(&folders).unwrap().lines().collect();
        if let Some(folder) = folders.iter().find(|it| !Path::new(it).exists()) {
            let why = format!("no {folder}; run fixtures/setup\n");
            assert!(std::env::var("CI").as_deref() != Ok("true"), "{why}");
            // Not `eprintln!`, whose output is hidden when the test passes.
            std::io::stderr()
                .write_all(format!("SKIPPED: {why}").as_bytes())
                .unwrap();
            return None;
        }
        let prelude = match api {
            Api::Ze => {
                "#include <level_zero/ze_ddi.h>
                #include <level_zero/zer_ddi.h>
                #include <level_zero/zet_ddi.h>
                #include <level_zero/loader/ze_loader.h>
                #include <level_zero/layers/zel_tracing_api.h>
                #include <level_zero/layers/zel_tracing_register_cb.h>"
            }
            Api::Hsa => {
                "#include <hsa/hsa_ext_amd.h>
                #include <hsa/hsa_ext_image.h>
                #include <hsa/hsa_ven_amd_loader.h>"
            }
            Api::Hip => {
                "#define __HIP_PLATFORM_AMD__
                #include <hip/hip_runtime_api.h>
                #include <hip/hip_gl_interop.h>"
            }
            // With this, it declares every version of each function.
            Api::Cuda => "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>",
        };
        let flags = folders.iter().map(|it| format!("-I{it}")).collect();
        Some(Self { flags, prelude })
    }

    /// Runs the C compiler on the headers and then `source`, and returns what it prints.
    pub fn compile(&self, flags: &[&str], source: &str) -> String {
        let mut cc = Command::new("gcc");
        cc.args(&self.flags).args(flags).args(["-w", "-xc", "-"]);
        cc.stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut cc = cc.spawn().expect("a C compiler");
        let source = format!(
            "#include <stdbool.h>\n#include <stddef.h>\n{}\n{source}",
            self.prelude
        );
        cc.stdin
            .take()
            .unwrap()
            .write_all(source.as_bytes())
            .unwrap();
        let output = cc.wait_with_output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).unwrap()
    }

    /// Has the compiler prove the conditions, of which there must be so many.
    pub fn assert(&self, at_least: usize, conditions: impl IntoIterator<Item = String>) {
        let line = |it| format!("_Static_assert({it}, \"{it}\");\n");
        let lines: Vec<_> = conditions.into_iter().map(line).collect();
        assert!(
            lines.len() >= at_least,
            "only {} things were compared",
            lines.len()
        );
        self.compile(&["-fsyntax-only"], &lines.concat());
    }

    /// The functions that start with `prefix`, each with the types of its result and its parameters.
    pub fn functions(&self, prefix: &str) -> BTreeMap<String, Vec<String>> {
        // After an error GCC deletes that file, which it could do to `/dev/stdout`.
        let listing = self.compile(&["-fsyntax-only", "-aux-info", "/proc/self/fd/1"], "");
        let prototype = Regex::new(&format!(r"\*/ extern (.*?)\b({prefix}\w+) \((.*)\);")).unwrap();
        // All pointers are alike, and this one hides commas.
        let callback = Regex::new(r"\(\*\) \([^()]*\)").unwrap();
        let function = |found: regex_lite::Captures| {
            let list = callback.replace_all(&found[3], "*");
            let parameters = list
                .split(", ")
                .filter(|it| *it != "void" && !it.starts_with("/*"));
            let types = [&found[1]]
                .into_iter()
                .chain(parameters)
                .map(|it| it.trim().to_owned());
            (found[2].to_owned(), types.collect())
        };
        prototype.captures_iter(&listing).map(function).collect()
    }
}
