//! Living in someone else's process.

mod lock;
pub mod reentry;
pub mod stack;

use std::sync::OnceLock;

pub use self::lock::Lock;
use crate::options::Options;

/// The options of this process. Bad ones end it.
#[inline]
pub fn options() -> &'static Options {
    static OPTIONS: OnceLock<Options> = OnceLock::new();
    OPTIONS.get_or_init(|| Options::from_environment().unwrap_or_default())
}
