//! How often a model's answers are the expected ones.

mod answering;
mod compare;
mod labels;
mod misses;
mod questions;
mod report;
mod scores;

use std::iter::zip;
use std::path::{Path, PathBuf};

use burn::config::Config;
pub(super) use compare::is_exact;
pub use labels::{Confusion, Deferral, LabelScore};
pub use misses::Miss;
pub use report::{Comparison, Evaluation, NamedScores};
pub use scores::{FieldScore, Scores};

use self::questions::Questions;
use self::scores::Outcome;
use super::check::{Attempt, Check};
use crate::data::DataOptions;
use crate::error::ensure;
use crate::generate::Completion;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

/// Settings for [`Pretrained::evaluate`].
#[derive(Config, Debug)]
#[non_exhaustive]
pub struct EvaluateConfig {
    /// The most tokens of an answer. The default is twice those of the expected one and its
    /// reasoning, or 64 if that is more. A model that reasons for longer gets 4,096 more.
    pub max_tokens: Option<usize>,
    /// Stops after this many records.
    pub max_records: Option<usize>,
    /// How many records are answered together.
    #[config(default = 16)]
    pub batch_size: usize,
    /// Whether a model with an adapter also answers without it.
    #[config(default = true)]
    pub base: bool,
    /// Whether records that the model was trained on are scored too. By default they are left out.
    pub include_trained: Option<bool>,
    /// What [`Scores::score`] is the mean of, and what decides the misses. The default is `exact`.
    pub check: Option<Check>,
    /// A file with a JSON schema that each answer is made to fit.
    pub json_schema: Option<PathBuf>,
    /// How to read the data. Its format may [restrict the answers](crate::RecordFormat::with_choices).
    #[config(default = "DataOptions::default()")]
    pub data_options: DataOptions,
}

impl Pretrained {
    /// Answers each record's prompt greedily, and compares that with the record's own answer. Of a
    /// folder or a data set with splits, the test data is taken, or else the validation data.
    /// Records that a `TrainJob` trained the model on are left out, and it is an error if none remain.
    ///
    /// `data` may also be the folder of a training run, which stands for the records that it held out.
    ///
    /// ```no_run
    /// use rotary_lm::eval::EvaluateConfig;
    /// use rotary_lm::{Backend, LoadOptions, Pretrained};
    ///
    /// let options = LoadOptions::default().with_adapter("runs/orders");
    /// let model = Pretrained::load(&options, &Backend::Auto.open()?.device, &())?;
    /// let evaluation = model.evaluate("test.csv".as_ref(), &EvaluateConfig::new(), &())?;
    /// println!("{:.0}% are right", 100.0 * evaluation.scores.exact_match);
    /// evaluation.write_misses("misses.csv")?;
    /// # Ok::<(), rotary_lm::Error>(())
    /// ```
    pub fn evaluate(
        &self,
        data: &Path,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<Evaluation> {
        let base = config.base.then(|| self.without_adapter(watcher)).flatten();
        self.evaluate_beside(base.as_ref(), data, config, watcher)
    }

    /// [`Pretrained::evaluate`] with a `base` that has the same tokens.
    pub(crate) fn evaluate_beside(
        &self,
        base: Option<&Self>,
        data: &Path,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<Evaluation> {
        let questions = Questions::read(self, data, config, watcher)?;
        let mut entrants = vec![("", self, &questions)];
        entrants.extend(base.map(|base| ("by the base", base, &questions)));
        let outcomes = answer_and_check(&entrants, config, watcher)?;
        let scores = |outcomes: &Vec<Outcome>| Scores::of(outcomes, &questions);
        Ok(Evaluation {
            records: questions.prompts.len(),
            scores: scores(&outcomes[0]),
            base: outcomes.get(1).map(scores),
            misses: Miss::all(&questions.prompts, &outcomes[0], outcomes.get(1)),
            rows: report::Rows::for_questions(&questions, config),
            name: if self.decoder.lora_config().is_some() {
                "adapter"
            } else {
                "model"
            },
            files: questions.files,
        })
    }

    /// The base, which shares this model's weights, its template and its end tokens.
    fn without_adapter(&self, watcher: &dyn Watcher) -> Option<Self> {
        let mut base = self.clone();
        base.decoder.detach_lora()?;
        if base.decoder.origin.edited {
            watcher.note("the weights under this adapter are not its base's own; evaluate the base by itself");
            return None;
        }
        Some(base)
    }
}

impl Comparison {
    /// [Evaluates](Pretrained::evaluate) several models, each with a name, on the records that none of them
    /// was trained on. Each is prompted in its own format. The base is that of the first.
    pub fn of(
        models: &[(&str, &Pretrained)],
        data: &Path,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> crate::Result<Self> {
        ensure!(!models.is_empty(), "there are no models to compare");
        let all = Questions::read_shared(models, data, config, watcher)?;
        let mut entrants =
            Vec::from_iter(zip(models, &all).map(|(&(name, model), own)| (name, model, own)));
        let base = config
            .base
            .then(|| models[0].1.without_adapter(watcher))
            .flatten();
        entrants.extend(base.as_ref().map(|base| ("by the base", base, &all[0])));
        let outcomes = answer_and_check(&entrants, config, watcher)?;
        let mut scores = Vec::new();
        for ((name, _, questions), outcomes) in zip(entrants, outcomes) {
            scores.push(NamedScores {
                name: name.to_owned(),
                scores: Scores::of(&outcomes, questions),
            });
        }
        Ok(Self {
            records: all[0].prompts.len(),
            base: base.and_then(|_| scores.pop()).map(|own| own.scores),
            adapters: scores,
            rows: report::Rows::for_questions(&all[0], config),
        })
    }
}

/// Has each model answer its questions, which are equally many. The texts are shown beside the progress.
fn answer_and_check(
    entrants: &[(&str, &Pretrained, &Questions)],
    config: &EvaluateConfig,
    watcher: &dyn Watcher,
) -> crate::Result<Vec<Vec<Outcome>>> {
    let check = config.check.clone().map_or_else(|| "exact".parse(), Ok)?;
    let checker = check.start()?;
    let mut answers: Vec<Completion> = Vec::new();
    for &(detail, model, questions) in entrants {
        answers.extend(answering::answer_all(
            model, questions, config, detail, watcher,
        )?);
    }
    let prompts = || {
        entrants
            .iter()
            .flat_map(|(_, _, questions)| &questions.prompts)
    };
    let attempts = Vec::from_iter(
        zip(prompts(), &answers).map(|(prompt, answer)| Attempt::new(prompt, answer)),
    );
    let scores = checker.score_all(&attempts, watcher)?;
    let mut outcomes = zip(prompts(), zip(answers, scores))
        .map(|(prompt, (answer, score))| Outcome::new(prompt, answer, score));
    let own = |(_, _, questions): &(_, _, &Questions)| {
        outcomes.by_ref().take(questions.prompts.len()).collect()
    };
    Ok(entrants.iter().map(own).collect())
}
