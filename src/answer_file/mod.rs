//! Answering a file of prompts into a copy of it, in bounded memory.
//!
//! There are three passes. The first checks and tokenizes every row into a `spool`. The second adds each
//! answer to a `journal` beside the output, from which an interrupted call goes on. The third joins the two.

mod journal;
mod output;
mod spool;
mod training_record;

use std::fmt;
use std::iter::repeat_n;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::Serialize;
use sha2::{Digest, Sha256};

use self::journal::Journal;
use self::spool::Spool;
use crate::data::fingerprint;
use crate::error::{At, Error, Result};
use crate::files;
use crate::generate::{AnswerOptions, Completion, Engine, FinishReason, RequestBuilder};
use crate::pretrained::Pretrained;
use crate::report::Spreadsheet;
use crate::watcher::{Task, Watcher};

/// What [`Engine::answer_file`] did.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct AnsweredFile {
    /// The file that it wrote.
    pub out: PathBuf,
    /// The rows of that, which has one for each answer.
    pub answers: usize,
    /// How many of those an earlier, interrupted call had finished.
    pub resumed: usize,
    /// How many reached `max_tokens`.
    pub cut_short: usize,
    /// The seed of the first answer.
    pub seed: u64,
}

impl Engine {
    /// Writes the rows and columns of `prompts` to `out`, with each answer beside its prompt. `out` ends in
    /// `.csv`, `.xlsx` or `.jsonl`, and must not exist. It appears whole or not at all.
    ///
    /// Until then the answers are kept in a file whose name is that of `out` with `.partial` after it. After
    /// [`Error::Interrupted`] or a kill, the same call goes on from there.
    ///
    /// ```no_run
    /// use rotary_lm::{AnswerOptions, Backend, Engine, EngineConfig, LoadOptions, Pretrained};
    ///
    /// let options = LoadOptions::default().with_adapter("runs/tickets").for_generation();
    /// let model = Pretrained::load(&options, &Backend::Auto.open()?.device, &())?;
    /// let mut engine = Engine::new(&model, EngineConfig::for_batches(8))?;
    /// engine.answer_file("inbox.xlsx", "sorted.xlsx", &AnswerOptions::default(), &())?;
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn answer_file(
        &mut self,
        prompts: impl AsRef<Path>,
        out: impl AsRef<Path>,
        options: &AnswerOptions,
        watcher: &dyn Watcher,
    ) -> Result<AnsweredFile> {
        let out = out.as_ref();
        let spreadsheet = Self::check_answers_path(out).and(Spreadsheet::named(out))?;
        let folder = files::folder_of(out);
        std::fs::create_dir_all(folder).at(folder)?;
        let mut builder = RequestBuilder::new(self.model(), options)?;
        let spool = Spool::new(
            self.model(),
            prompts.as_ref(),
            options,
            spreadsheet,
            folder,
            watcher,
        )?;

        let job = job_hash(self.model(), &spool, &builder, options);
        let mut journal = Journal::open(out, job, builder.config().seed)?;
        let resumed = journal.answers;
        let total = spool.len * builder.samples();
        if resumed > 0 {
            watcher.note(&format!("going on after {resumed} of {total} answers"));
        }
        if journal.seed != builder.config().seed {
            let mut options = options.clone();
            options.sampling.seed = Some(journal.seed);
            builder = RequestBuilder::new(self.model(), &options)?;
        }

        let rows = spool
            .rows()
            .at(folder)?
            .map_ok(|row| repeat_n(row, builder.samples()));
        let requests = rows
            .flatten_ok()
            .enumerate()
            .skip(resumed)
            .map(|(index, row)| {
                let row = row.at(folder)?;
                let request = (!row.tokens.is_empty())
                    .then(|| builder.request(index, row.tokens, &row.choices));
                request.transpose()
            });
        let mut keep = |answer: Completion| {
            if answer.finish_reason == FinishReason::Interrupted {
                return Err(Error::Interrupted);
            }
            journal.add(&answer)?;
            watcher.advance(Task::Generate, journal.answers as u64, total as u64, "");
            Ok(())
        };
        let outcome = self.complete_each(requests, &mut keep, watcher);
        if journal.answers < total {
            if journal.answers > 0 {
                let (count, path) = (journal.answers, journal.path.display());
                watcher.note(&format!(
                    "{count} of {total} answers are kept in {path}; run this again to go on"
                ));
            }
            return outcome.and(Err(Error::Interrupted));
        }

        let cut_short = output::write(out, spreadsheet, &spool, &journal, builder.samples())?;
        let seed = journal.seed;
        journal.remove()?;
        Ok(AnsweredFile {
            out: out.to_string_lossy().into_owned().into(),
            answers: total,
            resumed,
            cut_short,
            seed,
        })
    }

    /// Refuses an `out` that [`Engine::answer_file`] would, so that you can know before you load a model.
    pub fn check_answers_path(out: impl AsRef<Path>) -> Result<()> {
        let out = out.as_ref();
        let is_lines = out
            .extension()
            .is_some_and(|own| own.eq_ignore_ascii_case("jsonl"));
        if Spreadsheet::named(out)?.is_none() && !is_lines {
            return Err(Error::file(
                out,
                "the name must end in .csv, .xlsx or .jsonl",
            ));
        }
        files::check_free(out)?;
        files::check_writable(out)
    }
}

/// A hash of what decides the answers, so that those of two jobs are never mixed. A seed counts only if it
/// was given.
fn job_hash(
    model: &Pretrained,
    spool: &Spool,
    builder: &RequestBuilder,
    options: &AnswerOptions,
) -> String {
    let decoder = &model.decoder;
    let job = serde_json::json!([
        decoder.origin.base.fingerprint.samples,
        decoder.origin.merged_adapters,
        decoder.adapter().map(|adapter| adapter.checksum()),
        decoder.matrix_type().to_string(),
        decoder.compute(),
        decoder.cache_dtype().to_string(),
        decoder.config(),
        model.generation.special_settings(),
        model.generation.end_tokens,
        spool.hash,
        builder.config().clone().with_seed(0),
        options.sampling.seed,
        builder.samples(),
        builder.choice_list(),
        options.json_schema.as_deref().map(fingerprint),
    ]);
    format!("{:x}", Sha256::digest(job.to_string()))
}

impl fmt::Display for AnsweredFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "wrote {} answers to {}",
            self.answers,
            self.out.display()
        )?;
        if self.cut_short > 0 {
            write!(
                f,
                "; {} reached the limit on tokens, as their finish_reason shows",
                self.cut_short
            )?;
        }
        writeln!(f)
    }
}
