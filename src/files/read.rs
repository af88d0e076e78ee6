//! Decoding text and JSON files.

use std::fs::File;
use std::io::{self, BufRead, Read};
use std::path::Path;

use encoding_rs_io::{DecodeReaderBytes, DecodeReaderBytesBuilder};
use serde::de::DeserializeOwned;

use crate::error::{At, Error, Result, size};

/// The largest config, index, template or tokenizer file. These are read whole; data files are not.
const WHOLE_FILE_LIMIT: u64 = 256 << 20;

/// Streams a file as valid UTF-8 with `\n` line ends, whether it has a byte-order mark, UTF-16 or
/// CRLF.
pub(crate) struct TextReader<R = File> {
    source: DecodeReaderBytes<R, Vec<u8>>,
    /// The start of a character whose end has not been read yet.
    partial: Vec<u8>,
    ready: Vec<u8>,
    taken: usize,
    after_return: bool,
    lines: usize,
}

impl TextReader {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        Ok(Self::new(File::open(path).at(path)?))
    }
}

impl<R: Read> TextReader<R> {
    pub(crate) fn new(source: R) -> Self {
        let source = DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(source);
        Self {
            source,
            partial: Vec::new(),
            ready: Vec::new(),
            taken: 0,
            after_return: false,
            lines: 0,
        }
    }

    /// The next few whole characters, or an empty string at the end.
    pub(crate) fn next_piece(&mut self) -> io::Result<&str> {
        self.fill_buf()?;
        let start = std::mem::replace(&mut self.taken, self.ready.len());
        std::str::from_utf8(&self.ready[start..]).map_err(io::Error::other)
    }

    /// Decodes one more block. Returns false at the end of the file.
    fn refill(&mut self) -> io::Result<bool> {
        let mut block = std::mem::take(&mut self.partial);
        let read = (&mut self.source).take(1 << 16).read_to_end(&mut block)?;
        let (valid, broken) = match std::str::from_utf8(&block) {
            Ok(_) => (block.len(), false),
            Err(error) => (
                error.valid_up_to(),
                error.error_len().is_some() || read == 0,
            ),
        };
        self.partial = block.split_off(valid);
        let nul = block.contains(&0);
        if nul {
            block.truncate(block.iter().take_while(|&&byte| byte != 0).count());
        }
        if self.after_return || block.contains(&b'\r') {
            block.retain_mut(|byte| {
                let after_return = std::mem::replace(&mut self.after_return, *byte == b'\r');
                let second_half = after_return && *byte == b'\n';
                *byte = if self.after_return { b'\n' } else { *byte };
                !second_half
            });
        }
        self.lines += block.iter().filter(|&&byte| byte == b'\n').count();
        self.ready = block;
        self.taken = 0;
        if nul {
            return Err(
                self.refuse("holds a NUL byte: it is binary, or UTF-16 without a byte-order mark")
            );
        }
        if broken {
            return Err(self.refuse(&format!("is not UTF-8 (byte 0x{:02X})", self.partial[0])));
        }
        Ok(read > 0)
    }

    fn refuse(&self, cause: &str) -> io::Error {
        io::Error::new(
            io::ErrorKind::InvalidData,
            format!("line {} {cause}; save it as UTF-8 text", self.lines + 1),
        )
    }
}

impl<R: Read> BufRead for TextReader<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        while self.taken == self.ready.len() && self.refill()? {}
        Ok(&self.ready[self.taken..])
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
    let mut text = String::new();
    TextReader::open(path)?
        .take(WHOLE_FILE_LIMIT + 1)
        .read_to_string(&mut text)
        .at(path)?;
    if text.len() as u64 > WHOLE_FILE_LIMIT {
        return Err(Error::file(
            path,
            format!(
                "larger than {}, the limit for such a file",
                size(WHOLE_FILE_LIMIT)
            ),
        ));
    }
    refuse_lfs_pointer(path, text.as_bytes())?;
    Ok(text)
}

pub(crate) fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    serde_json::from_str(&read_text(path)?)
        .map_err(|error| Error::file(path, format!("cannot read the JSON: {error}")))
}

/// Reads a JSON file of our own, refusing a `version` that this release does not know.
pub(crate) fn read_versioned<T: DeserializeOwned>(path: &Path, known: u32) -> Result<T> {
    let value: serde_json::Value = read_json(path)?;
    if value["version"] != known {
        let found = &value["version"];
        return Err(Error::file(
            path,
            format!("format version {found}, but this release reads {known}; upgrade it"),
        ));
    }
    serde_json::from_value(value).map_err(|error| Error::file(path, error))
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
        io::read_to_string(TextReader::new(bytes))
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
                .starts_with("line 2 is not UTF-8 (byte 0xE9)")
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
                .contains("UTF-16")
        );
    }
}
