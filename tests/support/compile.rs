//! Compiling test programs, each once for as long as its source stays the same.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Run, Stack, repo};

/// How a program reaches the runtime.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    Linked,
    Dlsym,
}

impl Binding {
    pub fn name(self) -> &'static str {
        match self {
            Self::Linked => "linked",
            Self::Dlsym => "dlsym",
        }
    }

    /// What tells `gpu.h` about it.
    pub fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Linked => &[],
            Self::Dlsym => &["-DGPU_DLSYM"],
        }
    }
}

/// Compiles a C or C++ file of the checkout that needs no vendor's header.
pub fn compile(source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
    build(&repo(source), None, flags)
}

/// Compiles a SYCL file of the checkout with DPC++.
pub fn compile_sycl(source: &str, flags: &[&str]) -> Option<PathBuf> {
    let compiler = super::dependency("dpcpp/bin/icpx")?;
    Some(build_with(
        &compiler,
        &repo(source),
        None,
        &[&["-fsycl"], flags].concat(),
    ))
}

/// Compiles an OpenCL C file of the checkout to SPIR-V, with debug information.
pub fn compile_spirv(source: &str, optimization: &str) -> Option<Vec<u8>> {
    let (clang, translator) = super::tool("clang").zip(super::tool("llvm-spirv-14"))?;
    let folder = tempfile::tempdir().unwrap();
    let flags = [
        "-c",
        "-g",
        "-cl-std=CL2.0",
        "-ffp-contract=fast",
        "-target",
        "spir64",
        "-emit-llvm",
        "-o",
        "code.bc",
        optimization,
    ];
    Command::new(clang)
        .current_dir(&folder)
        .args(flags)
        .arg(repo(source))
        .run()
        .assert_exit(0);
    Command::new(translator)
        .current_dir(&folder)
        .args(["--spirv-ext=+SPV_INTEL_subgroups", "code.bc"])
        .run()
        .assert_exit(0);
    Some(fs::read(folder.path().join("code.spv")).unwrap())
}

/// The same file under another name, which is how devsan knows a client.
pub fn renamed(built: PathBuf, name: &str) -> PathBuf {
    let link = built.with_file_name(name);
    // An earlier test may have made it.
    let _ = fs::hard_link(built, &link);
    link
}

impl Stack {
    /// Compiles a C or C++ file of the checkout against this stack's headers and libraries.
    pub fn compile(&self, source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
        let mut all = flags.to_vec();
        let api = format!("-DGPU_API_{}", self.api.to_uppercase());
        all.push(&api);
        all.extend(self.variable("GPU_CFLAGS").split_whitespace());
        if !flags.contains(&"-DGPU_DLSYM") {
            all.extend(self.variable("GPU_LIBS").split_whitespace());
        }
        build(&repo(source), None, &all)
    }

    /// This stack's `libgpu.so`: the functions of `gpu.h`.
    pub fn libgpu(&self, binding: Binding) -> PathBuf {
        let flags = ["-shared", "-fPIC", "-DGPU_SHARED", "-Wl,-soname,libgpu.so"];
        self.compile(
            "fixtures/include/libgpu.c",
            &[&flags, binding.flags()].concat(),
        )
    }

    /// Compiles a file that uses only `gpu.h`. All stacks get the same binary, which takes the
    /// `libgpu.so` that [`Stack::with_libgpu`] puts on its library path.
    pub fn compile_portable(&self, source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
        let flags = [flags, &["-DGPU_SHARED"]].concat();
        build(&repo(source), Some(self), &flags)
    }

    /// `program` on this stack, with its `libgpu.so` at hand.
    pub fn with_libgpu(&self, program: impl AsRef<Path>, binding: Binding) -> Command {
        let mut command = self.command(program.as_ref());
        command.prepend("LD_LIBRARY_PATH", self.libgpu(binding).parent().unwrap());
        command
    }

    /// Compiles a file that uses only `gpu.h`, and gives the command that runs it unchecked.
    pub fn portable(&self, source: impl AsRef<Path>, flags: &[&str]) -> Command {
        self.with_libgpu(self.compile_portable(source, flags), Binding::Linked)
    }
}

fn build(source: &Path, libgpu: Option<&Stack>, flags: &[&str]) -> PathBuf {
    let is_cpp = source
        .extension()
        .is_some_and(|extension| extension == "cpp");
    build_with(
        Path::new(if is_cpp { "g++" } else { "gcc" }),
        source,
        libgpu,
        flags,
    )
}

/// `libgpu` only lends its symbols' names to the linker, so it is no part of the cache's key.
fn build_with(compiler: &Path, source: &Path, libgpu: Option<&Stack>, flags: &[&str]) -> PathBuf {
    let include = repo("fixtures/include");
    let mut key = DefaultHasher::new();
    (source, fs::read(source).unwrap(), flags).hash(&mut key);
    let searched = flags
        .iter()
        .filter_map(|flag| flag.strip_prefix("-I"))
        .map(Path::new);
    let ours = searched.filter(|folder| folder.starts_with(repo("")));
    for folder in ours.chain([&*include, source.parent().unwrap()]) {
        headers_in(folder).for_each(|header| fs::read(header).unwrap().hash(&mut key));
    }

    let folder = super::scratch().join(format!("cc/{:016x}", key.finish()));
    let mut binary = folder.join(source.file_stem().unwrap());
    if flags.contains(&"-shared") {
        binary.set_extension("so");
    }
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !binary.exists() {
        let mut cc = Command::new(compiler);
        cc.args(["-g", "-Wall", "-pipe", "-pthread", "-D_GNU_SOURCE", "-I"])
            .arg(include);
        cc.arg(source).args(flags);
        cc.args(libgpu.map(|stack| stack.libgpu(Binding::Dlsym)));
        // An interrupted compiler must leave nothing that looks finished.
        let partial = folder.join("partial");
        cc.args(["-ldl", "-o"]).arg(&partial).run().assert_exit(0);
        fs::rename(partial, &binary).unwrap();
    }
    binary
}

fn headers_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    files
        .into_iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "h"))
}
