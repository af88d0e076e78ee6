//! A data set as tokens in a mapped file, so that its size is not bounded by memory.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::ops::{ControlFlow, Range};
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use sha2::{Digest, Sha256};

use super::discover::Format;
use super::example::{Encoder, TARGET, id};
use super::read::{Dataset, open, read_records};
use super::record::{Answer, Record};
use crate::error::{At, Error, Result, invalid};
use crate::pretrained::Pretrained;
use crate::watcher::{Task, Watcher};

/// How data is cut into examples.
#[derive(Clone, Copy)]
pub(crate) struct Cutting {
    pub(crate) seq_len: usize,
    /// For training, a window of a text also holds the next window's first token, so every token is
    /// a target once.
    pub(crate) training: bool,
    /// Reading stops after this many examples.
    pub(crate) limit: usize,
}

/// One example: a run of tokens that attends only to itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    start: usize,
    pub(crate) len: u32,
    /// The record that it comes from, counted from 1. It is 0 for a window of a plain text file.
    pub(super) record: u32,
}

#[derive(Default)]
struct Counts {
    texts: usize,
    records: usize,
    cut: usize,
    without_target: usize,
    with_empty_turn: usize,
    keys: Vec<String>,
}

pub(crate) struct Corpus {
    map: Mmap,
    pub(crate) spans: Vec<Span>,
    /// A hash of the tokens and their marks.
    pub(crate) fingerprint: String,
    counts: Counts,
    seq_len: usize,
}

struct Builder<'a> {
    model: &'a Pretrained,
    cutting: Cutting,
    file: BufWriter<File>,
    folder: &'a Path,
    hasher: Sha256,
    written: usize,
    spans: Vec<Span>,
    counts: Counts,
}

impl Corpus {
    /// Tokenizes `dataset` into a nameless file in `folder`, which goes away with the process
    /// however that ends.
    pub(crate) fn build(
        model: &Pretrained,
        dataset: Dataset,
        cutting: Cutting,
        folder: &Path,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let file = BufWriter::new(tempfile::tempfile_in(folder).at(folder)?);
        let hasher = Sha256::new();
        let counts = Counts::default();
        let mut builder = Builder {
            model,
            cutting,
            file,
            folder,
            hasher,
            written: 0,
            spans: Vec::new(),
            counts,
        };
        match dataset {
            Dataset::Files(files) => builder.add_files(files, watcher)?,
            Dataset::Records(records) => builder.add_records(records, watcher)?,
        }
        let Builder {
            file,
            hasher,
            mut spans,
            counts,
            ..
        } = builder;
        spans.truncate(cutting.limit);
        let file = file
            .into_inner()
            .map_err(|error| error.into_error())
            .at(folder)?;
        // SAFETY: the file has no name, and nothing writes to it from here on.
        let map = unsafe { Mmap::map(&file) }.at(folder)?;
        let fingerprint = format!("{:x}", hasher.finalize())[..16].to_owned();
        let corpus = Self {
            map,
            spans,
            fingerprint,
            counts,
            seq_len: cutting.seq_len,
        };
        if corpus.spans.is_empty() {
            let hint = if corpus.counts.cut > 0 {
                "; raise `seq_len`"
            } else {
                ""
            };
            let error = invalid!(
                "the data is empty or has no targets: {}{hint}",
                corpus.summary()
            );
            return Err(match dataset {
                Dataset::Files(files) => error.in_file(&files[0]),
                Dataset::Records(_) => error,
            });
        }
        Ok(corpus)
    }

    /// An example's tokens, with their [`TARGET`] marks. The first token's mark means nothing.
    pub(crate) fn tokens(&self, span: Span) -> &[u32] {
        &bytemuck::cast_slice(&self.map)[span.start..][..span.len as usize]
    }

    pub(crate) fn bytes(&self) -> usize {
        self.map.len()
    }

    pub(crate) fn has_records(&self) -> bool {
        self.counts.records > 0
    }

    /// What was read, in words.
    pub(crate) fn summary(&self) -> String {
        let Counts {
            texts,
            records,
            cut,
            without_target,
            with_empty_turn,
            keys,
        } = &self.counts;
        let seq_len = self.seq_len;
        let texts = (*texts > 0)
            .then(|| format!("{texts} text file{}", if *texts == 1 { "" } else { "s" }));
        let records = (*records > 0 || texts.is_none()).then(|| {
            let keys = if keys.is_empty() {
                String::new()
            } else {
                format!(" ({})", keys.join("; "))
            };
            let empty = match with_empty_turn {
                0 => String::new(),
                count => format!(", {count} with an empty prompt or answer"),
            };
            let lost = format!(
                "{cut} cut short at {seq_len} tokens, {without_target} skipped with no target"
            );
            format!("{records} records{keys}{empty}, {lost}")
        });
        format!(
            "read {}: {} tokens",
            Vec::from_iter(texts.into_iter().chain(records)).join(" and "),
            self.map.len() / 4
        )
    }
}

impl Builder<'_> {
    fn add_files(&mut self, files: &[PathBuf], watcher: &dyn Watcher) -> Result<()> {
        let sizes: Vec<u64> = files
            .iter()
            .map(|path| path.metadata().map_or(0, |found| found.len()))
            .collect();
        let total = sizes.iter().sum();
        let mut before = 0;
        for (path, size) in files.iter().zip(sizes) {
            self.add_file(path, files.len() > 1, &|read| {
                watcher.advance(Task::Tokenize, before + read.min(size), total, "");
                watcher.check()
            })?;
            before += size;
            if self.spans.len() >= self.cutting.limit {
                break;
            }
        }
        Ok(())
    }

    fn add_file(
        &mut self,
        path: &Path,
        one_of_many: bool,
        progress: &dyn Fn(u64) -> Result<()>,
    ) -> Result<()> {
        let model = self.model;
        let Cutting {
            seq_len,
            training,
            limit,
        } = self.cutting;
        let start = self.written;
        let encoder = Encoder::new(&model.tokenizer, seq_len)?;
        let flow = |full: bool| {
            if full {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        };
        let (reader, format) = open(path)?;
        if format == Format::Text {
            model
                .tokenizer
                .encode_stream(reader, path, &mut |ids, read| {
                    self.write(&Vec::from_iter(ids.iter().map(|id| id | TARGET)))?;
                    progress(read)?;
                    Ok(flow(
                        self.spans.len() + (self.written - start) / (seq_len + 1) >= limit,
                    ))
                })?;
            if let Some(end) = encoder
                .end
                .filter(|_| training && one_of_many && self.written > start)
            {
                self.write(&[end | TARGET])?;
            }
            self.counts.texts += 1;
            self.add_windows(start..self.written, 0, training);
            return Ok(());
        }
        read_records(reader, format, path, &mut |fields, read| {
            self.add_record(&encoder, &Record::parse(&fields, Answer::Required)?)?;
            progress(read)?;
            Ok(flow(self.spans.len() >= limit))
        })
    }

    fn add_records(&mut self, records: &[Record], watcher: &dyn Watcher) -> Result<()> {
        let encoder = Encoder::new(&self.model.tokenizer, self.cutting.seq_len)?;
        for (index, record) in records.iter().enumerate() {
            watcher.check()?;
            self.add_record(&encoder, record)
                .map_err(|error| match error {
                    Error::Invalid(message) => invalid!("the record at index {index}: {message}"),
                    other => other,
                })?;
        }
        Ok(())
    }

    fn add_record(&mut self, encoder: &Encoder, record: &Record) -> Result<()> {
        let example = encoder.encode(record)?;
        let keys = record.keys.join(" + ");
        self.counts.records += 1;
        self.counts.cut += usize::from(example.cut);
        self.counts.with_empty_turn += usize::from(record.has_empty_turn());
        if !self.counts.keys.contains(&keys) {
            self.counts.keys.push(keys);
        }
        let has_target = example
            .tokens
            .iter()
            .skip(1)
            .any(|token| token & TARGET != 0);
        if !has_target {
            self.counts.without_target += 1;
            return Ok(());
        }
        let start = self.written;
        self.write(&example.tokens)?;
        self.add_windows(start..self.written, self.counts.records as u32, true);
        Ok(())
    }

    fn write(&mut self, tokens: &[u32]) -> Result<()> {
        self.model
            .check_tokens(&[tokens.iter().copied().map(id).max().unwrap_or(0)])?;
        self.hasher.update(bytemuck::cast_slice(tokens));
        self.written += tokens.len();
        self.file
            .write_all(bytemuck::cast_slice(tokens))
            .at(self.folder)
    }

    fn add_windows(&mut self, tokens: Range<usize>, record: u32, overlap: bool) {
        let seq_len = self.cutting.seq_len;
        self.hasher.update((tokens.end as u64).to_le_bytes());
        let window = |start: usize| Span {
            start,
            len: (tokens.end - start).min(seq_len + usize::from(overlap)) as u32,
            record,
        };
        self.spans.extend(
            tokens
                .clone()
                .step_by(seq_len)
                .map(window)
                .filter(|span| span.len > 1),
        );
    }
}
