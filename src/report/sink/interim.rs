//! Stands in for `clients` until that lands.

use crate::report::record::Frame;

pub fn is_vendor_frame(frame: &Frame) -> bool {
    let system = |module: &String| {
        ["/lib/", "/usr/lib/"]
            .iter()
            .any(|it| module.starts_with(it))
    };
    frame.module.as_ref().is_some_and(system) || frame.function.as_deref() == Some("_start")
}

pub fn runtime_owns(_: &[Frame]) -> bool {
    false
}

pub fn pools_left_on() -> Vec<String> {
    Vec::new()
}
