//! A limit on how deeply a file's columns nest.
//!
//! The `parquet` crate builds a schema by recursion and sets no limit, so a deep one would overflow
//! the stack. The schema is therefore measured first, in the footer, where it is a flat list in
//! Thrift's compact encoding.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};

use parquet::errors::{ParquetError, Result};
use parquet::file::FOOTER_SIZE;
use parquet::file::metadata::FooterTail;

/// The most groups around a value. A struct is one group, and a list or a map two.
const LIMIT: usize = 100;
/// The field of the footer that has the schema, and that of an element which counts its children.
const SCHEMA: u64 = 2;
const CHILDREN: u64 = 5;

pub(super) fn check(mut file: &File) -> Result<()> {
    let mut tail = [0; FOOTER_SIZE];
    let end = file.seek(SeekFrom::End(-(FOOTER_SIZE as i64)))?;
    file.read_exact(&mut tail)?;
    let length = FooterTail::try_new(&tail)?.metadata_length() as u64;
    file.seek(SeekFrom::Start(
        end.checked_sub(length).ok_or_else(damaged)?,
    ))?;
    let mut footer = Thrift(BufReader::new(file.take(length)));
    let mut id = 0;
    while let Some(kind) = footer.field(&mut id)? {
        if id == SCHEMA {
            return check_schema(&mut footer);
        }
        footer.skip(kind, 0)?;
    }
    Err(damaged())
}

fn check_schema(footer: &mut Thrift<impl Read>) -> Result<()> {
    // For each group around the next element, how many of its children are still to come.
    let mut open: Vec<u64> = Vec::new();
    for _ in 0..footer.list()?.0 {
        let mut children = 0;
        let mut id = 0;
        while let Some(kind) = footer.field(&mut id)? {
            if id == CHILDREN {
                children = footer.varint()? >> 1;
            } else {
                footer.skip(kind, 0)?;
            }
        }
        if let Some(left) = open.last_mut() {
            *left -= 1;
        }
        open.push(children);
        while open.pop_if(|left| *left == 0).is_some() {}
        // The row itself is a group too.
        if open.len() > LIMIT + 1 {
            let message = format!("its columns nest more than {LIMIT} deep");
            return Err(ParquetError::General(message));
        }
    }
    Ok(())
}

fn damaged() -> ParquetError {
    ParquetError::General("its footer is damaged".to_owned())
}

/// Reads the types that a schema is written with.
struct Thrift<R>(R);

impl<R: Read> Thrift<R> {
    fn byte(&mut self) -> Result<u8> {
        let mut byte = [0];
        self.0.read_exact(&mut byte)?;
        Ok(byte[0])
    }

    /// A signed number has its sign in the lowest bit.
    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            number |= u64::from(byte & 0x7F) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged())
    }

    /// The type of a struct's next field, if there is one. `id` moves on to that field's.
    fn field(&mut self, id: &mut u64) -> Result<Option<u8>> {
        let byte = self.byte()?;
        *id = match byte >> 4 {
            0 if byte == 0 => return Ok(None),
            0 => self.varint()? >> 1,
            step => id.saturating_add(step.into()),
        };
        Ok(Some(byte & 0xF))
    }

    /// A list's length and the type of its items.
    fn list(&mut self) -> Result<(u64, u8)> {
        let byte = self.byte()?;
        let length = match byte >> 4 {
            15 => self.varint()?,
            short => short.into(),
        };
        Ok((length, byte & 0xF))
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Result<()> {
        const TRUE: u8 = 1;
        const FALSE: u8 = 2;
        const BYTE: u8 = 3;
        const I16: u8 = 4;
        const I64: u8 = 6;
        const BINARY: u8 = 8;
        const LIST: u8 = 9;
        const STRUCT: u8 = 12;
        match kind {
            TRUE | FALSE => {}
            BYTE => _ = self.byte()?,
            I16..=I64 => _ = self.varint()?,
            BINARY => {
                let length = self.varint()?;
                io::copy(&mut (&mut self.0).take(length), &mut io::sink())?;
            }
            LIST if depth < LIMIT => {
                let (length, item) = self.list()?;
                for _ in 0..length {
                    // In a list, a boolean takes a byte.
                    self.skip(item.max(BYTE), depth + 1)?;
                }
            }
            STRUCT if depth < LIMIT => {
                while let Some(kind) = self.field(&mut 0)? {
                    self.skip(kind, depth + 1)?;
                }
            }
            _ => return Err(damaged()),
        }
        Ok(())
    }
}
