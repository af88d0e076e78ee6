//! Checks a table's quotes as it is read. The `csv` crate takes any quotes at all, so one stray
//! quote would silently make one cell of many rows.

use std::io::{self, Read};

use derive_new::new;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    CellStart,
    Unquoted,
    Quoted,
    /// Just after a quote in a quoted cell, which closes it unless another follows.
    AfterQuote,
    /// In spaces after the closing quote.
    Closed,
}

#[derive(new)]
pub(super) struct CheckedQuotes<R> {
    source: R,
    delimiter: u8,
    #[new(value = "Place::CellStart")]
    place: Place,
    /// The line that `source` has reached.
    line: u64,
    /// The line where the latest quoted cell starts.
    #[new(default)]
    opened: u64,
}

impl<R> CheckedQuotes<R> {
    fn pass(&mut self, byte: u8) -> io::Result<()> {
        use Place::{AfterQuote, CellStart, Closed, Quoted, Unquoted};
        self.place = match (self.place, byte) {
            (Quoted, b'"') => AfterQuote,
            (Quoted, _) | (AfterQuote, b'"') => Quoted,
            _ if byte == self.delimiter || byte == b'\n' => CellStart,
            (CellStart, b'"') => {
                self.opened = self.line;
                Quoted
            }
            (CellStart | Unquoted, _) => Unquoted,
            (AfterQuote | Closed, b' ') => Closed,
            (AfterQuote | Closed, _) => {
                let line = self.line;
                return Err(self.refuse(&format!(
                    "has more text after its next quote, on line {line}"
                )));
            }
        };
        self.line += u64::from(byte == b'\n');
        Ok(())
    }

    fn refuse(&self, fault: &str) -> io::Error {
        let message = format!(
            "line {}: a cell starts with a quote and {fault}; put the whole cell in quotes, and double each quote in it",
            self.opened
        );
        io::Error::new(io::ErrorKind::InvalidData, message)
    }
}

impl<R: Read> Read for CheckedQuotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if count == 0 && self.place == Place::Quoted {
            return Err(self.refuse("is never closed"));
        }
        for &byte in &buffer[..count] {
            self.pass(byte)?;
        }
        Ok(count)
    }
}
