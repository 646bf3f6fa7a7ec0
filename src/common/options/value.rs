//! The types that an option can have.

use std::num::NonZeroU64;
use std::path::PathBuf;

pub trait Value: Sized {
    const PLACEHOLDER: &'static str;

    /// The error says what was expected.
    fn parse(text: &str) -> Result<Self, String>;

    /// The one usual spelling.
    fn show(&self) -> String;
}

/// Looks `text` up among `words`, in any letter case.
pub fn choose<T: Copy>(text: &str, words: &[(&str, T)]) -> Result<T, String> {
    let found = words
        .iter()
        .find(|(word, _)| word.eq_ignore_ascii_case(text));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let words: Vec<_> = words.iter().map(|&(word, _)| word).collect();
        let nearest = super::nearest(text, words.iter().copied());
        format!(
            "expected one of {}; the nearest is '{nearest}'",
            words.join(", ")
        )
    })
}

macro_rules! choices {
    ($($type:ident { $first:ident = $first_word:literal $(, $variant:ident = $word:literal)* })*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $type {
            $first,
            $($variant,)*
        }

        impl Value for $type {
            const PLACEHOLDER: &'static str = concat!($first_word $(, "|", $word)*);

            fn parse(text: &str) -> Result<Self, String> {
                value::choose(text, &[($first_word, Self::$first) $(, ($word, Self::$variant))*])
            }

            fn show(&self) -> String {
                match self { Self::$first => $first_word, $(Self::$variant => $word,)* }.into()
            }
        }
    )*};
}
pub(super) use choices;

impl Value for bool {
    const PLACEHOLDER: &'static str = "BOOL";

    fn parse(text: &str) -> Result<Self, String> {
        let pairs = [["0", "1"], ["false", "true"], ["no", "yes"], ["off", "on"]];
        choose(
            text,
            pairs
                .map(|[no, yes]| [(no, false), (yes, true)])
                .as_flattened(),
        )
    }

    fn show(&self) -> String {
        u8::from(*self).to_string()
    }
}

/// The numbers from 0 to `MOST`.
pub struct Bounded<const MOST: u64>;

impl<const MOST: u64> Bounded<MOST> {
    pub fn check(text: &str) -> Result<u64, String> {
        let number = text.parse().ok().filter(|&number| number <= MOST);
        number.ok_or_else(|| format!("expected a whole number from 0 to {MOST}"))
    }
}

/// A power of two that every GPU's page is a multiple of, or nothing.
pub struct Alignment;

impl Alignment {
    pub fn check(text: &str) -> Result<(), String> {
        let is_good =
            text.is_empty() || Bounded::<65536>::check(text).is_ok_and(u64::is_power_of_two);
        is_good
            .then_some(())
            .ok_or_else(|| "expected a power of two from 1 to 65536".into())
    }
}

macro_rules! numbers {
    ($($type:ty),*) => {$(
        impl Value for $type {
            const PLACEHOLDER: &'static str = "N";

            fn parse(text: &str) -> Result<Self, String> {
                Bounded::<{ Self::MAX as u64 }>::check(text).map(|number| number as Self)
            }

            fn show(&self) -> String {
                self.to_string()
            }
        }
    )*};
}
numbers!(u8, u64, usize);

/// Empty means none.
impl Value for Option<u64> {
    const PLACEHOLDER: &'static str = u64::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        (!text.is_empty()).then(|| u64::parse(text)).transpose()
    }

    fn show(&self) -> String {
        self.map(|number| number.to_string()).unwrap_or_default()
    }
}

/// Empty and zero both mean none.
impl Value for Option<NonZeroU64> {
    const PLACEHOLDER: &'static str = u64::PLACEHOLDER;

    fn parse(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            Ok(None)
        } else {
            u64::parse(text).map(NonZeroU64::new)
        }
    }

    fn show(&self) -> String {
        self.map(NonZeroU64::get).show()
    }
}

impl Value for String {
    const PLACEHOLDER: &'static str = "TEXT";

    fn parse(text: &str) -> Result<Self, String> {
        Ok(text.into())
    }

    fn show(&self) -> String {
        self.clone()
    }
}

/// A relative path is fixed at once, as the program may change its folder before the first report.
impl Value for Option<PathBuf> {
    const PLACEHOLDER: &'static str = "PATH";

    fn parse(text: &str) -> Result<Self, String> {
        let absolute = || std::path::absolute(text).unwrap_or_else(|_| text.into());
        Ok((!text.is_empty()).then(absolute))
    }

    fn show(&self) -> String {
        self.iter().map(|path| path.to_string_lossy()).collect()
    }
}
