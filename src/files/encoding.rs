//! The names of text encodings.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result, excerpt, invalid};

/// A text encoding, parsed from any of its names on the web: `utf-8` (the default), `cp1252`,
/// `latin1`, `utf-16le`, `shift_jis`, `gbk` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Encoding(pub(super) &'static encoding_rs::Encoding);

impl Default for Encoding {
    fn default() -> Self {
        Self(encoding_rs::UTF_8)
    }
}

impl FromStr for Encoding {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        // Python's spellings, such as `latin-1`, `utf_8` and `utf-8-sig`, are common too.
        let plain = name
            .to_lowercase()
            .replace('_', "-")
            .replace("-sig", "")
            .replace("cp932", "ms932");
        let spellings = [name, &plain, &plain.replace('-', "")];
        let found = spellings
            .iter()
            .find_map(|label| encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()));
        found.map(Self).ok_or_else(|| {
            invalid!(
                "unknown encoding {:?}; some known ones are utf-8, cp1252, latin1, utf-16le, macintosh, shift_jis and gbk",
                excerpt(name)
            )
        })
    }
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.0.name())
    }
}

impl TryFrom<String> for Encoding {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

impl From<Encoding> for String {
    fn from(encoding: Encoding) -> Self {
        encoding.to_string()
    }
}
