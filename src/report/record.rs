//! What is stored: plain values that mean the same outside the process they came from.

use serde::{Deserialize, Serialize};

/// One line of a stack. An inlined call is a frame of its own, at its caller's address.
///
/// A frame of an interpreted language has a function, a file and a line, and nothing else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Frame {
    /// The instruction's address in the process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<u64>,
    /// The path of the executable or library.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub module: Option<String>,
    /// The address within `module`, as `addr2line` takes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<u64>,
    /// Demangled, and without the hash of a Rust symbol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub function: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub column: Option<u32>,
}
