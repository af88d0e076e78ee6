//! The records that a model is scored on.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use itertools::Itertools;

use super::EvaluateConfig;
use crate::data::{
    AnswerKind, AnswerSurvey, Answers, DataFiles, DataOptions, HeldOut, Prompt, Purpose, Reading,
    all_trained_on, fingerprint, label_key,
};
use crate::error::{Error, Result, Setting, diagnostic, ensure, excerpt};
use crate::generate::{AnswerOptions, RequestBuilder};
use crate::model::RecordSet;
use crate::pretrained::Pretrained;
use crate::watcher::Watcher;

pub(super) struct Questions {
    pub(super) prompts: Vec<Prompt>,
    pub(super) builder: RequestBuilder,
    /// The choices, and any other expected answer. There are none unless the answers are labels.
    pub(super) labels: Vec<String>,
    pub(super) files: Vec<PathBuf>,
}

impl Questions {
    pub(super) fn read(
        model: &Pretrained,
        data: &Path,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        ensure!(
            config.max_records != Some(0) && config.max_tokens != Some(0) && config.batch_size > 0,
            "the numbers of records and of tokens, and the batch size, must be at least 1"
        );
        let Some(held_out) = HeldOut::read(data)? else {
            let files = DataFiles::find_split(data, Purpose::Test, &config.data_options, watcher)?;
            let reading = Reading {
                limit: config.max_records,
                ..Reading::default()
            };
            return Self::read_files(model, files, reading, &config.data_options, config, watcher);
        };
        // The first rows of a file may all have one label. The first hashes are a random sample.
        let limit = config.max_records.unwrap_or(usize::MAX);
        let reading = Reading {
            only: Some(held_out.records.first(limit)),
            limit: config.max_records,
            ..Reading::default()
        };
        let options = held_out.options(&config.data_options);
        let questions =
            Self::read_files(model, held_out.paths(), reading, &options, config, watcher)?;
        let (found, held) = (questions.prompts.len(), held_out.count());
        if found < held.min(limit) {
            watcher.note(&format!(
                "warning: only {found} of the {held} rows that the run held out are still in its data as they were"
            ));
        }
        Ok(questions)
    }

    /// Each model's own prompts for the records of the first that no other was trained on.
    pub(super) fn read_shared(
        models: &[(&str, &Pretrained)],
        data: &Path,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> Result<Vec<Self>> {
        let mut all = vec![Self::read(models[0].1, data, config, watcher)?];
        let mut options = config.data_options.clone();
        if let Some(held_out) = HeldOut::read(data)? {
            options = held_out.options(&options);
        }
        let count = all[0].prompts.len();
        for (_, model) in &models[1..] {
            let reading = Reading {
                limit: all[0].prompts.last().map(|prompt| prompt.number),
                ..Reading::default()
            };
            all.push(Self::read_files(
                model,
                all[0].files.clone(),
                reading,
                &options,
                config,
                &(),
            )?);
        }
        let uses = all
            .iter()
            .flat_map(|own| &own.prompts)
            .counts_by(|prompt| prompt.number);
        for questions in &mut all {
            questions
                .prompts
                .retain(|prompt| uses[&prompt.number] == models.len());
        }
        match all[0].prompts.len() {
            0 => return Err(all_trained_on(&all[0].files[0])),
            left if left < count => watcher.note(&format!(
                "leaving out {} records that one of the other models was trained on",
                count - left
            )),
            _ => {}
        }
        Ok(all)
    }

    fn read_files(
        model: &Pretrained,
        files: Vec<PathBuf>,
        mut reading: Reading,
        options: &DataOptions,
        config: &EvaluateConfig,
        watcher: &dyn Watcher,
    ) -> Result<Self> {
        let answer_options = AnswerOptions {
            json_schema: config.json_schema.clone(),
            data_options: options.clone(),
            ..AnswerOptions::default()
        };
        let builder = RequestBuilder::new(model, &answer_options)?;
        if config.include_trained != Some(true) {
            reading.trained = trained_records(model, &files)?;
        }
        reading.answers = match &config.check {
            Some(check) if !check.needs_expected() => Answers::IfPresent,
            _ => Answers::Required,
        };
        let mut prompts = model.prompts_in(&files, &reading, options, watcher)?;
        prompts.retain(|prompt| !prompt.tokens.is_empty());
        if prompts.is_empty() {
            let message = diagnostic!(
                "none of the rows that the run held out is here as it was, with the run's columns and formats; name \
                 the data to score with {}"; Setting::Data
            );
            return Err(Error::file(&files[0], message));
        }
        let mut questions = Self {
            prompts,
            builder,
            labels: Vec::new(),
            files,
        };
        questions.settle_answers(config, watcher)?;
        Ok(questions)
    }

    /// Finds the labels, and spells the expected answers as the choices do. It refuses or warns of those that a
    /// score would say little about.
    fn settle_answers(&mut self, config: &EvaluateConfig, watcher: &dyn Watcher) -> Result<()> {
        let choices = self.builder.choice_list().to_vec();
        let spellings: HashMap<String, &String> =
            choices.iter().map(|own| (label_key(own), own)).collect();
        let mut survey = AnswerSurvey::default();
        let mut expected = Vec::new();
        for prompt in self
            .prompts
            .iter_mut()
            .filter(|prompt| prompt.choices.is_empty())
        {
            let Some(answer) = &mut prompt.expected else {
                continue;
            };
            if let Some(choice) = spellings
                .get(&label_key(answer))
                .filter(|_| !choices.contains(answer))
            {
                answer.clone_from(choice);
            }
            survey.add(answer, &String::new);
            expected.push(answer.trim().to_owned());
        }
        if let Some(check) = &config.check {
            for prompt in &self.prompts {
                let checked = check.check_expected(prompt.expected.as_deref().unwrap_or_default());
                checked.map_err(|error| self.at_record(prompt, error))?;
            }
        }

        if let count @ 1.. = expected.iter().filter(|own| own.is_empty()).count() {
            watcher.note(&format!(
                "warning: {count} of the records expect an empty answer"
            ));
        }
        let known: HashSet<&str> = choices.iter().map(|own| own.trim()).collect();
        let strangers = Vec::from_iter(expected.iter().filter(|own| !known.contains(own.as_str())));
        if let Some(first) = strangers.first().filter(|_| !choices.is_empty()) {
            let (count, first) = (strangers.len(), excerpt(first));
            watcher.note(&format!(
                "warning: {count} of the records expect an answer that is not among the choices, such as {first:?}"
            ));
        }
        if choices.is_empty() && survey.kind() == AnswerKind::FreeText && config.check.is_none() {
            watcher.advise(&diagnostic!(
                "these answers are free text, so an exact match says little; score what matters with {}"; Setting::Check
            ));
        }
        if !expected.is_empty() && (!choices.is_empty() || survey.kind() == AnswerKind::Labels) {
            let all = choices
                .iter()
                .map(|own| own.trim())
                .chain(expected.iter().map(String::as_str).sorted());
            self.labels = all.unique().map(str::to_owned).collect();
        }
        Ok(())
    }

    pub(super) fn at_record(&self, prompt: &Prompt, error: Error) -> Error {
        let number = prompt.number;
        Error::file(
            &self.files[0],
            diagnostic!("record {number}: {}"; error.diagnostic()),
        )
    }
}

/// A run of format version 2 noted only its files, which are refused whole.
fn trained_records(model: &Pretrained, files: &[PathBuf]) -> Result<RecordSet> {
    let trained = model.decoder.trained_records();
    let is_noted =
        |file: &&PathBuf| fingerprint(file).is_some_and(|own| model.trained_on.contains(&own));
    match files.iter().find(is_noted) {
        Some(file) if trained.is_empty() => Err(all_trained_on(file)),
        _ => Ok(trained),
    }
}
