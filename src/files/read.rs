//! Decoding text and JSON files.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;
use std::str::FromStr;

use encoding_rs::{Decoder, DecoderResult};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result, Setting, diagnostic, excerpt, invalid, size};

/// The largest config, index, template or tokenizer file. These are read whole; data files are not.
const WHOLE_FILE_LIMIT: u64 = 256 << 20;

/// A text encoding, parsed from any of its names on the web: `utf-8` (the default), `cp1252`,
/// `latin1`, `utf-16le`, `shift_jis`, `gbk` and so on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Encoding(&'static encoding_rs::Encoding);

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

/// Streams a file as UTF-8 with `\n` line ends. A byte-order mark overrules the encoding given.
pub(crate) struct TextReader<R> {
    source: R,
    /// Absent after the end of the source.
    decoder: Option<Decoder>,
    ready: String,
    taken: usize,
    after_return: bool,
    lines: usize,
}

impl<R: Read> TextReader<R> {
    pub(crate) fn new(source: R, encoding: Encoding) -> Self {
        Self {
            source,
            decoder: Some(encoding.0.new_decoder()),
            ready: String::new(),
            taken: 0,
            after_return: false,
            lines: 0,
        }
    }

    /// The next few whole characters, or an empty string at the end.
    #[cfg(feature = "text")]
    pub(crate) fn next_piece(&mut self) -> io::Result<&str> {
        self.fill_buf()?;
        let start = std::mem::replace(&mut self.taken, self.ready.len());
        Ok(&self.ready[start..])
    }

    /// Decodes one more block. Returns false after the end of the file.
    fn refill(&mut self) -> io::Result<bool> {
        let Some(mut decoder) = self.decoder.take() else {
            return Ok(false);
        };
        let mut block = Vec::new();
        let is_last = (&mut self.source).take(1 << 16).read_to_end(&mut block)? == 0;
        let room = decoder.max_utf8_buffer_length_without_replacement(block.len());
        let mut text = String::with_capacity(room.expect("a block is small"));
        let (result, _) = decoder.decode_to_string_without_replacement(&block, &mut text, is_last);

        // No text has a NUL, but binary files and UTF-16 that is read as UTF-8 do.
        let nul = text.find('\0');
        text.truncate(nul.unwrap_or(text.len()));
        self.ready = self.with_plain_line_ends(text);
        self.taken = 0;
        self.lines += self.ready.matches('\n').count();
        if nul.is_some() || result != DecoderResult::InputEmpty {
            let cause = nul.map_or("", |_| " (it holds a NUL)");
            let line = self.lines + 1;
            let message = diagnostic!(
                "line {line} is not {} text{cause}; save the file as UTF-8, or for data set {} to its own, such as \
                 cp1252 or utf-16le";
                decoder.encoding().name(), Setting::Encoding
            );
            return Err(io::Error::new(io::ErrorKind::InvalidData, message));
        }
        self.decoder = (!is_last).then_some(decoder);
        Ok(true)
    }

    fn with_plain_line_ends(&mut self, mut text: String) -> String {
        let splits_a_line_end = self.after_return && text.starts_with('\n');
        self.after_return = text.ends_with('\r');
        if splits_a_line_end {
            text.remove(0);
        }
        if text.contains('\r') {
            text = text.replace("\r\n", "\n").replace('\r', "\n");
        }
        text
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.taken == self.ready.len() && self.refill()? {}
        Ok(&self.ready.as_bytes()[self.taken..])
    }

    fn consume(&mut self, amount: usize) {
        self.taken += amount;
    }
}

impl<R: Read> Read for TextReader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

/// Reads a small text file whole.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_text_from(File::open(path).at(path)?, path)
}

/// Reads the content of the small text file `path` from `source`.
pub(crate) fn read_text_from(source: impl Read, path: &Path) -> Result<String> {
    let mut text = String::new();
    TextReader::new(source, Encoding::default())
        .take(WHOLE_FILE_LIMIT + 1)
        .read_to_string(&mut text)
        .at(path)?;
    if text.len() as u64 > WHOLE_FILE_LIMIT {
        let limit = size(WHOLE_FILE_LIMIT);
        let message = format!("larger than {limit}, the limit for such a file");
        return Err(Error::file(path, message));
    }
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

#[cfg(feature = "text")]
pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    parse_json(&read_text(path)?, path)
}

/// Parses JSON that has been read from `path`.
pub(crate) fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    serde_json::from_str(text)
        .map_err(|error| Error::file(path, format!("cannot read the JSON: {error}")))
}

/// Reads a JSON file of our own, whose `version` must be from 1 to `known`.
#[cfg(feature = "text")]
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<T> {
    parse_versioned(&read_text(path)?, known, path)
}

/// [`read_versioned`] for a text that has been read from `path`.
pub(crate) fn parse_versioned<T: DeserializeOwned>(
    text: &str,
    known: u32,
    path: &Path,
) -> Result<T> {
    let value: serde_json::Value = parse_json(text, path)?;
    let found = &value["version"];
    if !(1..=known).any(|version| *found == version) {
        let message =
            format!("format version {found}, but this release reads up to {known}; upgrade it");
        return Err(Error::file(path, message));
    }
    serde_json::from_value(value).map_err(|error| Error::file(path, error.to_string()))
}

pub(crate) fn refuse_lfs_pointer(path: &Path, content: &[u8]) -> Result<()> {
    if content.starts_with(b"version https://git-lfs") {
        return Err(Error::file(
            path,
            "this is a Git LFS pointer, not the file itself; run `git lfs pull`",
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> io::Result<String> {
        io::read_to_string(TextReader::new(bytes, Encoding::default()))
    }

    #[test]
    fn every_encoding_gives_the_same_text_across_block_edges() {
        let clean = "é🦀 line\n".repeat(20_000);
        let windows = clean.replace('\n', "\r\n");
        let utf16 = |order: fn(u16) -> [u8; 2]| -> Vec<u8> {
            std::iter::once(0xFEFF)
                .chain(windows.encode_utf16())
                .flat_map(order)
                .collect()
        };
        let marked = format!("\u{FEFF}{windows}").into_bytes();
        for bytes in [
            marked,
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
            clean.replace('\n', "\r").into(),
        ] {
            assert!(decode(&bytes).unwrap() == clean);
        }
    }

    #[test]
    fn bad_bytes_are_refused_with_their_line() {
        assert!(
            decode(b"one\ncaf\xE9 x")
                .unwrap_err()
                .to_string()
                .starts_with("line 2 is not UTF-8")
        );
        assert!(
            decode(b"cut \xF0\x9F")
                .unwrap_err()
                .to_string()
                .contains("not UTF-8")
        );
        assert!(
            decode(b"a\0b\0")
                .unwrap_err()
                .to_string()
                .contains("utf-16le")
        );
    }
}
