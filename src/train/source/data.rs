//! A run's data: finding it, tokenizing it, and holding some out for validation.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use itertools::Itertools;

use crate::data::{
    AnswerKind, Corpus, CorpusConfig, DataFiles, Dataset, MAX_SEQ_LEN, PackedSequence, Purpose,
    Span, TooLong, Wanted, inputs,
};
use crate::error::{Error, Result, Setting, diagnostic, ensure};
use crate::model::RecordSet;
use crate::pretrained::Pretrained;
use crate::train::job::Start;
use crate::train::settings::ObjectiveKind;
use crate::train::setup::Setup;
use crate::watcher::Watcher;

/// A place in a [`RunData`]. An item is what `batch_size` counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(in crate::train) enum Item {
    Train(usize),
    Valid(usize),
}

/// The tokens of a source, grouped into items, and the defaults that suit them.
pub(in crate::train) struct RunData {
    /// The training files' tokens, then the validation files' if there are any.
    pub(in crate::train) corpora: Vec<Corpus>,
    pub(in crate::train) train: Vec<PackedSequence>,
    pub(in crate::train) valid: Vec<PackedSequence>,
    /// The tokens that a packed sequence is filled to. A longer record is a sequence by itself.
    pub(in crate::train) seq_len: usize,
    /// The passes over the data, unless the settings say otherwise.
    pub(in crate::train) epochs: usize,
    /// What the usual learning rate is divided by.
    pub(in crate::train) lr_divisor: f64,
    /// The steps that the examples were packed for, where sequences are not simply filled.
    pub(in crate::train) steps_wanted: Option<usize>,
    pub(in crate::train) sampling: Option<Sampling>,
}

/// How the prompts of a run are answered.
#[derive(Clone, Copy)]
pub(in crate::train) struct Sampling {
    /// The answers to each prompt.
    pub(in crate::train) samples: usize,
    pub(in crate::train) max_tokens: usize,
}

impl RunData {
    pub(in crate::train) fn validation_corpus(&self) -> &Corpus {
        &self.corpora[self.corpora.len() - 1]
    }

    pub(super) fn corpus_of(&self, item: Item) -> &Corpus {
        match item {
            Item::Train(_) => &self.corpora[0],
            Item::Valid(_) => self.validation_corpus(),
        }
    }

    pub(in crate::train) fn examples(&self, item: Item) -> &PackedSequence {
        match item {
            Item::Train(index) => &self.train[index],
            Item::Valid(index) => &self.valid[index],
        }
    }

    /// The inputs of the longest training item.
    pub(in crate::train) fn most_inputs(&self) -> usize {
        self.train
            .iter()
            .map(|item| inputs(item))
            .max()
            .unwrap_or(0)
    }

    /// The most inputs of one validation.
    pub(in crate::train) fn valid_inputs(&self) -> usize {
        let answer = self.sampling.map_or(0, |own| own.max_tokens);
        self.valid
            .iter()
            .map(|item| inputs(item) + item.len() * answer)
            .sum()
    }
}

/// The files that the job's `data` and `valid` stand for. A job that has records has none.
pub(in crate::train) fn find_files(setup: &Setup) -> Result<DataFiles> {
    let Setup { job, watcher, .. } = *setup;
    let options = &setup.data_options;
    let mut files = DataFiles::default();
    if job.data.as_os_str().is_empty() {
        ensure!(!job.records.is_empty(), "there are no records to train on");
    } else {
        ensure!(
            job.records.is_empty(),
            "a job takes {} or `records`, not both"; Setting::Data
        );
        files = DataFiles::find(&job.data, options, watcher)?;
        if files.train.is_empty() {
            return Err(Error::file(
                &job.data,
                "by their names, the files of this folder are validation or test data; to train on one, name it itself",
            ));
        }
    }
    if !files.valid.is_empty() && !job.valid_records.is_empty() {
        return Err(Error::file(
            &job.data,
            "this folder has its own validation data; leave out `valid_records`",
        ));
    }
    if let Some(valid) = &job.valid {
        if !files.valid.is_empty() {
            watcher.note("the data's own validation split is not used, as another is named");
        }
        files.valid = DataFiles::find_split(valid, Purpose::Validation, options, watcher)?;
        // A sheet that is kept beside the training data is not trained on too.
        let is_valid = |file: &PathBuf| files.valid.iter().any(|other| is_same_file(file, other));
        if !files.train.iter().all(is_valid) {
            files.train.retain(|file| !is_valid(file));
        }
    }
    Ok(files)
}

fn is_same_file(left: &Path, right: &Path) -> bool {
    matches!((left.canonicalize(), right.canonicalize()), (Ok(a), Ok(b)) if a == b)
}

/// The most tokens of a pair or a chat, and what becomes of a longer one.
pub(super) fn record_limit(setup: &Setup, model: &Pretrained, seq_len: usize) -> (usize, TooLong) {
    let skip_long = diagnostic!("set {} to train without such records"; Setting::SkipLong);
    let (record_len, limit, way_out) = match (setup.seq_len(), &setup.job.start) {
        (Some(given), _) => (
            given,
            "the length asked for",
            diagnostic!("raise {} or leave it out, or {}"; Setting::SeqLen, skip_long),
        ),
        (None, Start::Scratch) => (MAX_SEQ_LEN, "any sequence can be", skip_long),
        (None, _) => (
            model.reach.max(seq_len).min(MAX_SEQ_LEN),
            "the model's length",
            diagnostic!("{}, or lengthen the model with {}"; skip_long, Setting::RopeScaling),
        ),
    };
    let too_long = if setup.format.truncates {
        TooLong::Truncate
    } else if setup.settings.skip_long {
        TooLong::Skip
    } else {
        TooLong::Refuse { limit, way_out }
    };
    (record_len, too_long)
}

/// The examples of `data`, less those that are validated on.
fn not_validated(setup: &Setup, data: &Corpus, valid: &Corpus) -> Result<Vec<Span>> {
    if !setup.format.separates_validation {
        return Ok(data.spans.clone());
    }
    let spans = data.spans_not_in(valid);
    ensure!(
        !spans.is_empty(),
        "all the training data is in the validation data too, which is never trained on; name other data as \
         {}, or have a share held out with {}"; Setting::Valid, Setting::ValidFraction
    );
    if let shared @ 1.. = data.spans.len() - spans.len() {
        setup.watcher.note(&format!(
            "{shared} of the examples are in the validation data too, and are not trained on"
        ));
    }
    Ok(spans)
}

/// Everything that a source needs to read the job's data.
pub(in crate::train) struct Reader<'a> {
    pub(in crate::train) setup: &'a Setup<'a>,
    pub(in crate::train) model: &'a Pretrained,
    pub(in crate::train) files: &'a DataFiles,
    pub(in crate::train) seq_len: usize,
    /// The tokens go into a nameless file in this folder.
    pub(in crate::train) scratch: &'a Path,
}

impl Reader<'_> {
    /// Texts, preferences and a teacher's answers count as free text, and checked answers as exact.
    pub(in crate::train) fn answer_kind(&self, corpus: &Corpus) -> AnswerKind {
        let Setup {
            format,
            objective,
            data_options,
            ..
        } = self.setup;
        if self.setup.settings.objective == ObjectiveKind::Grpo {
            return AnswerKind::Exact;
        }
        let is_compared = objective.takes_preferences() || self.setup.teacher.is_some();
        if !format.knows_answer_kinds || is_compared || !corpus.has_answers() {
            return AnswerKind::FreeText;
        }
        let survey = corpus.answer_survey();
        match data_options.format.choices.as_deref() {
            Some([]) => survey.kind_without_labels(),
            Some(_) => AnswerKind::Labels,
            None => survey.kind(),
        }
    }

    /// The choices that the result remembers. A model keeps its own as long as its new answers are among
    /// them, and adds to them where both have some in common.
    pub(in crate::train) fn choices(&self, corpus: &Corpus) -> Option<Vec<String>> {
        let own = self.model.record_format.choice_list();
        if self.setup.data_options.format.choices.is_some() || corpus.prompts().len() > 0 {
            return (!own.is_empty()).then(|| own.to_vec());
        }
        let answers = corpus.answer_survey().distinct()?;
        let known = answers.iter().filter(|answer| own.contains(answer)).count();
        if known < answers.len() && self.answer_kind(corpus) != AnswerKind::Labels {
            return None;
        }
        let kept = own.iter().filter(|_| known > 0);
        let choices = Vec::from_iter(kept.chain(&answers).unique().cloned());
        (!choices.is_empty()).then_some(choices)
    }

    /// The corpora, and their examples for training and for validation. Where a share is held out,
    /// it has none of the `learnt` records.
    pub(super) fn read(
        &self,
        wanted: Wanted,
        learnt: &RecordSet,
    ) -> Result<(Vec<Corpus>, [Vec<Span>; 2])> {
        let Self { setup, files, .. } = *self;
        let Setup { job, watcher, .. } = *setup;
        let (record_len, too_long) = record_limit(setup, self.model, self.seq_len);
        let config = CorpusConfig {
            seq_len: self.seq_len,
            record_len,
            too_long,
            training: true,
            limit: usize::MAX,
            wanted,
        };
        let read = |files, records, name: &str| {
            let dataset = Dataset::new(files, records, &setup.data_options);
            let build = |watcher: &dyn Watcher| {
                Corpus::build(self.model, dataset, &config, self.scratch, watcher)
            };
            let corpus = setup.deadline.bound("reading the data", watcher, build);
            corpus.inspect(|corpus| watcher.note(&format!("{name}: {}", corpus.summary())))
        };
        let corpus = read(&files.train, &job.records, "data")?;
        if self.answer_kind(&corpus) == AnswerKind::Labels {
            corpus
                .answer_survey()
                .check_labels()
                .map_err(|error| match &files.train[..] {
                    [only] => error.in_file(only),
                    _ => error,
                })?;
        }
        let has_valid = !files.valid.is_empty() || !job.valid_records.is_empty();
        if has_valid && setup.settings.valid_fraction != Some(0.0) {
            let valid = read(&files.valid, &job.valid_records, "validation data")?;
            let spans = [not_validated(setup, &corpus, &valid)?, valid.spans.clone()];
            return Ok((vec![corpus, valid], spans));
        }
        let kind = self.answer_kind(&corpus);
        let fraction = setup
            .settings
            .valid_fraction
            .unwrap_or(corpus.usual_valid_fraction(kind));
        let mut skipped = HashSet::new();
        if setup.format.separates_validation {
            skipped = corpus.numbers_in(learnt);
        }
        let spans = corpus.hold_out(kind, &skipped, fraction, setup.settings.seed);
        Ok((vec![corpus], spans.into()))
    }
}
