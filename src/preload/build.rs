//! Tells the build script of `devsan` where this crate is, so that it can build `libdevsan.so`.

fn main() {
    let source = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets it");
    println!("cargo::metadata=source={source}");
    // A glibc before 2.35 lacks it. `stack/mapping.rs` stands in.
    println!("cargo::rustc-link-arg=-Wl,--wrap=_dl_find_object");
    println!("cargo::rerun-if-changed=build.rs");
}
