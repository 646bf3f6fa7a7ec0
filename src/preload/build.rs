//! Tells the build script of `devsan` where this crate is, so that it can build `libdevsan.so`.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    println!("cargo::metadata=source={source}");
    println!("cargo::rerun-if-changed=build.rs");
}
