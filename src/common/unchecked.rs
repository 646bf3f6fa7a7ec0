//! The ways to a GPU that devsan does not check.

/// How each library's file name starts, and its API.
const LIBRARIES: [(&str, &str); 2] = [("libOpenCL.so", "OpenCL"), ("libvulkan.so", "Vulkan")];

/// The unchecked API that the library at `path` provides.
pub fn api_of(path: &[u8]) -> Option<&'static str> {
    let name = path.rsplit(|&byte| byte == b'/').next()?;
    let mut known = LIBRARIES.into_iter();
    known.find_map(|(start, api)| name.starts_with(start.as_bytes()).then_some(api))
}

/// The end of a sentence about a program.
pub fn remark(api: &str) -> String {
    format!("loads {api}, and devsan does not check what is done through that API")
}
