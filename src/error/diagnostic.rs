//! The text of an error or a note, with the settings that it names kept as data.

use std::cell::RefCell;
use std::fmt;

use derive_more::{Deref, Display};

use super::setting::Setting;

/// A message for a person. It dereferences to its text, in which each [`Setting`] has its name in
/// the library.
///
/// ```
/// use rotary_lm::{Diagnostic, Setting};
///
/// let message = Diagnostic::from("raise ").and(Setting::SeqLen);
/// assert_eq!(message.to_string(), "raise `seq_len`");
/// assert_eq!(message.settings(), [Setting::SeqLen]);
/// assert_eq!(message.spelled(|setting| setting.name().to_uppercase()), "raise SEQ_LEN");
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Deref, Display)]
#[display("{text}")]
pub struct Diagnostic {
    #[deref(forward)]
    text: String,
    /// Each setting, after the offset in `text` at which its quoted name starts.
    settings: Vec<(usize, Setting)>,
}

impl Diagnostic {
    /// This message followed by a text, a setting or another message.
    #[must_use]
    pub fn and(mut self, next: impl Into<Self>) -> Self {
        let next = next.into();
        for (start, setting) in next.settings {
            self.settings.push((self.text.len() + start, setting));
        }
        self.text += &next.text;
        self
    }

    /// The settings that it names, each once and in order.
    pub fn settings(&self) -> Vec<Setting> {
        let mut distinct = Vec::new();
        for (_, setting) in &self.settings {
            if !distinct.contains(setting) {
                distinct.push(*setting);
            }
        }
        distinct
    }

    /// The text, with each setting under the name that `spell` gives it.
    pub fn spelled(&self, spell: impl Fn(Setting) -> String) -> String {
        let mut text = self.text.clone();
        for &(start, setting) in self.settings.iter().rev() {
            text.replace_range(start..start + setting.quoted().len(), &spell(setting));
        }
        text
    }
}

impl<T: Into<String>> From<T> for Diagnostic {
    fn from(text: T) -> Self {
        Self {
            text: text.into(),
            settings: Vec::new(),
        }
    }
}

impl From<Setting> for Diagnostic {
    fn from(setting: Setting) -> Self {
        Self {
            text: setting.quoted(),
            settings: vec![(0, setting)],
        }
    }
}

impl std::error::Error for Diagnostic {}

/// Builds a [`Diagnostic`] as `format!` builds a string. Arguments after a semicolon, in place of
/// the comma, are settings or other diagnostics, and stay data:
/// `diagnostic!("{} must be under {limit}"; Setting::SeqLen)`.
macro_rules! format_diagnostic {
    ($format:literal; $($argument:expr),+ $(,)?) => {{
        let builder = $crate::error::Builder::default();
        builder.build(format_args!($format, $(builder.argument($argument)),+))
    }};
    ($($message:tt)+) => { $crate::error::Diagnostic::from(format!($($message)+)) };
}

// Under this name, a plain `use` would import the namespace of `#[diagnostic]` attributes too.
pub(crate) use format_diagnostic as diagnostic;

/// Collects the pieces of a format string in order. The formatter writes the plain ones, and each
/// of [`Builder::argument`] appends itself when its turn comes.
#[derive(Default)]
pub(crate) struct Builder(RefCell<Diagnostic>);

impl Builder {
    pub(crate) fn argument(&self, value: impl Into<Diagnostic>) -> impl fmt::Display {
        let value = value.into();
        fmt::from_fn(move |_| {
            self.0.replace(self.0.take().and(value.clone()));
            Ok(())
        })
    }

    pub(crate) fn build(&self, arguments: fmt::Arguments) -> Diagnostic {
        fmt::write(&mut &*self, arguments).expect("writing to a string cannot fail");
        self.0.take()
    }
}

impl fmt::Write for &Builder {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.borrow_mut().text += text;
        Ok(())
    }
}
