//! A run's data, tokenized, split and packed into rows.

use std::path::Path;

use super::job::TrainJob;
use crate::data::{self, Batch, Corpus, Cutting, DataFiles, Dataset, PackedRow};
use crate::error::{Error, Result, ensure};
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// The most tokens that are held out by default.
const VALID_TOKENS: f64 = 250_000.0;

/// Where a job's examples come from.
#[derive(Clone, Copy)]
pub(super) struct Sources<'a> {
    pub(super) train: Dataset<'a>,
    valid: Option<Dataset<'a>>,
}

/// The files that the job's `data` stands for. A job that trains on records has none.
pub(super) fn find_files(job: &TrainJob, watcher: &dyn Watcher) -> Result<DataFiles> {
    if job.data.as_os_str().is_empty() {
        ensure!(!job.records.is_empty(), "there are no records to train on");
        return Ok(DataFiles::default());
    }
    ensure!(
        job.records.is_empty(),
        "a job takes `data` or `records`, not both"
    );
    let files = DataFiles::find(&job.data, watcher)?;
    if files.train.is_empty() {
        return Err(Error::file(
            &job.data,
            "this folder has validation data but nothing to train on",
        ));
    }
    if !files.valid.is_empty() && !job.valid_records.is_empty() {
        return Err(Error::file(
            &job.data,
            "this folder has its own validation data; leave out `valid_records`",
        ));
    }
    Ok(files)
}

impl<'a> Sources<'a> {
    pub(super) fn new(job: &'a TrainJob, files: &'a DataFiles) -> Self {
        let either = |files: &'a [_], records: &'a [_]| match (files, records) {
            ([], []) => None,
            ([], records) => Some(Dataset::Records(records)),
            (files, _) => Some(Dataset::Files(files)),
        };
        Self {
            train: either(&files.train, &job.records).expect("`find_files` checked"),
            valid: either(&files.valid, &job.valid_records),
        }
    }
}

pub(super) struct Rows {
    /// The training files' tokens, then the validation files' if there are any.
    pub(super) corpora: Vec<Corpus>,
    pub(super) train: Vec<PackedRow>,
    pub(super) valid: Vec<PackedRow>,
    pub(super) seq_len: usize,
}

/// The inputs in a row.
pub(super) fn inputs(row: &PackedRow) -> usize {
    row.iter().map(|span| span.len as usize - 1).sum()
}

impl Rows {
    pub(super) fn training_batch<'a>(&self, rows: impl Iterator<Item = &'a PackedRow>) -> Batch {
        Batch::of(&self.corpora[0], rows, self.seq_len)
    }

    pub(super) fn validation_batch<'a>(&self, rows: impl Iterator<Item = &'a PackedRow>) -> Batch {
        Batch::of(&self.corpora[self.corpora.len() - 1], rows, self.seq_len)
    }

    /// The marked tokens of the data's first example.
    pub(super) fn example(&self) -> &[u32] {
        self.corpora[0].tokens(self.corpora[0].spans[0])
    }

    pub(super) fn bytes(&self) -> usize {
        self.corpora.iter().map(Corpus::bytes).sum()
    }
}

pub(super) fn read_data(
    job: &TrainJob,
    model: &Pretrained,
    sources: Sources,
    seq_len: usize,
    scratch: &Path,
    watcher: &dyn Watcher,
) -> Result<Rows> {
    let settings = &job.config.training;
    let cutting = Cutting {
        seq_len,
        training: true,
        limit: usize::MAX,
    };
    let read = |dataset: Dataset, name: &str| {
        let corpus = Corpus::build(model, dataset, cutting, scratch, watcher);
        corpus.inspect(|corpus| watcher.note(&format!("{name}: {}", corpus.summary())))
    };
    let mut corpora = vec![read(sources.train, "data")?];
    let (train, valid) = match sources.valid {
        Some(dataset) if settings.valid_fraction != Some(0.0) => {
            corpora.push(read(dataset, "validation data")?);
            (corpora[0].spans.clone(), corpora[1].spans.clone())
        }
        _ => {
            let usual = (VALID_TOKENS / (corpora[0].bytes() / 4) as f64).min(0.05);
            let fraction = settings.valid_fraction.unwrap_or(usual);
            data::hold_out(&corpora[0].spans, fraction, settings.seed)
        }
    };
    let examples = train.len();
    let held = valid.len();
    let train = data::into_rows(train, settings.pack, seq_len, settings.seed);
    let valid = data::into_rows(valid, settings.pack, seq_len, settings.seed);
    watcher.note(&format!(
        "training on {examples} examples in {} rows of up to {seq_len} tokens; {held} held out",
        train.len()
    ));
    Ok(Rows {
        corpora,
        train,
        valid,
        seq_len,
    })
}
