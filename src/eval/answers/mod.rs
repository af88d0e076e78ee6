//! How often a model's answers are the expected ones.

mod compare;
mod report;
mod scores;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use burn::config::Config;
pub use report::{Evaluation, Miss};
pub use scores::{FieldScore, Scores};

use self::compare::{Verdict, structure};
use crate::data::{DataFiles, DataOptions, Prompt, Purpose, Reading, all_trained_on, fingerprint};
use crate::error::ensure;
use crate::generate::{Completion, Engine, EngineConfig, FinishReason, GenerateConfig, Request};
use crate::model::RecordSet;
use crate::pretrained::Pretrained;
use crate::watcher::{Task, Watcher};

/// The default limit on an answer is never below this many tokens.
const LEAST_ROOM: usize = 64;
/// A model whose reasoning does not fit in the default limit gets this many tokens more.
const REASONING_ROOM: usize = 4096;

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
    /// How to read the data.
    #[config(default = "DataOptions::default()")]
    pub data_options: DataOptions,
}

impl Pretrained {
    /// Answers each record's prompt greedily, and compares that with the record's own answer. Of a
    /// folder or a data set with splits, the test data is taken, or else the validation data.
    /// Records that a `TrainJob` trained the model on are left out, and it is an error if none remain.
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
        ensure!(
            config.max_records != Some(0) && config.max_tokens != Some(0) && config.batch_size > 0,
            "the numbers of records and of tokens, and the batch size, must be at least 1"
        );
        let options = &config.data_options;
        let files = DataFiles::find_split(data, Purpose::Test, options, watcher)?;
        let mut trained = RecordSet::default();
        if config.include_trained != Some(true) {
            trained = self.decoder.trained_records();
            let is_noted = |file: &&PathBuf| {
                fingerprint(file).is_some_and(|own| self.trained_on.contains(&own))
            };
            if trained.is_empty()
                && let Some(file) = files.iter().find(is_noted)
            {
                return Err(all_trained_on(file));
            }
        }
        let limit = config.max_records.unwrap_or(usize::MAX);
        let reading = Reading::Questions { limit, trained };
        let prompts = self.prompts_in(&files, reading, options, watcher)?;
        let empty = prompts.iter().filter(|own| own.expected.trim().is_empty());
        if let count @ 1.. = empty.count() {
            watcher.note(&format!(
                "warning: {count} of the records expect an empty answer"
            ));
        }

        let answers = self.answer_all(&prompts, config, "", watcher)?;
        let base = config.base.then(|| self.without_adapter(watcher)).flatten();
        let base_answers = base
            .map(|base| base.answer_all(&prompts, config, "without the adapter", watcher))
            .transpose()?;

        let (verdicts, scores) = judge(&prompts, &answers);
        let mut misses = Vec::new();
        for (index, verdict) in verdicts.into_iter().enumerate() {
            if verdict.is_exact {
                continue;
            }
            let wrong = verdict.fields.into_iter().filter(|(_, is_right)| !is_right);
            misses.push(Miss {
                record: prompts[index].number,
                prompt: prompts[index].text.clone(),
                expected: prompts[index].expected.clone(),
                answer: answers[index].text.clone(),
                wrong_fields: wrong.map(|(name, _)| name).collect(),
                base_answer: base_answers.as_ref().map(|all| all[index].text.clone()),
            });
        }
        Ok(Evaluation {
            records: prompts.len(),
            scores,
            base: base_answers.map(|answers| judge(&prompts, &answers).1),
            misses,
            expects_json: prompts.iter().any(|own| structure(&own.expected).is_some()),
            files,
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

    /// In the order of the prompts.
    fn answer_all(
        &self,
        prompts: &[Prompt],
        config: &EvaluateConfig,
        detail: &str,
        watcher: &dyn Watcher,
    ) -> crate::Result<Vec<Completion>> {
        let mut engine = Engine::new(self, EngineConfig::for_batches(config.batch_size))?;
        let usual_limit = |prompt: &Prompt| LEAST_ROOM.max(2 * prompt.expected_tokens);
        let request = |prompt: &Prompt, limit: usize| {
            let greedy = GenerateConfig::new()
                .with_max_tokens(limit)
                .with_stop(self.generation.stop.clone());
            Request::new(prompt.tokens.clone(), greedy)
        };
        let mut running = HashMap::new();
        for (index, prompt) in prompts.iter().enumerate() {
            let limit = config.max_tokens.unwrap_or(usual_limit(prompt));
            running.insert(engine.add(request(prompt, limit))?, index);
        }
        let mut answers = vec![Completion::default(); prompts.len()];
        while !engine.is_idle() {
            watcher.check()?;
            for update in engine.step(watcher) {
                let Some(answer) = update.outcome.transpose()? else {
                    continue;
                };
                let index = running.remove(&update.id).expect("it was added here");
                let prompt = &prompts[index];
                let room = self.reach.saturating_sub(prompt.tokens.len());
                let longer = room.min(usual_limit(prompt) + REASONING_ROOM);
                let ran_out = answer.finish_reason == FinishReason::Length;
                let needs_room = ran_out && !answer.reasoning().is_empty();
                if needs_room && config.max_tokens.is_none() && answer.tokens.len() < longer {
                    running.insert(engine.add(request(prompt, longer))?, index);
                }
                answers[index] = answer;
            }
            let done = (prompts.len() - running.len()) as u64;
            watcher.advance(Task::Generate, done, prompts.len() as u64, detail);
        }
        Ok(answers)
    }
}

fn judge(prompts: &[Prompt], answers: &[Completion]) -> (Vec<Verdict>, Scores) {
    let mut verdicts = Vec::new();
    let mut reached_limit = 0;
    for (prompt, answer) in prompts.iter().zip(answers) {
        verdicts.push(Verdict::of(answer.content(), &prompt.expected));
        reached_limit += usize::from(answer.finish_reason == FinishReason::Length);
    }
    let scores = Scores::of(&verdicts, reached_limit);
    (verdicts, scores)
}
