//! `rotary generate`

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rotary_lm::{
    Completion, Engine, FinishReason, GenerateConfig, JsonSchema, Request, Result, Task, Watcher,
};
use serde::Serialize;

use crate::data_flags::DataFlags;
use crate::draft_flags::DraftFlags;
use crate::input::InputFlags;
use crate::model_flags::ModelFlags;
use crate::process;
use crate::sampling_flags::SamplingFlags;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    input: InputFlags,
    /// A JSON Lines or CSV file of prompts. Training records will do.
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// How many of the file's prompts to answer together.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Go on from the prompt as it is, without the chat template.
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    #[command(flatten)]
    reading: DataFlags,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

#[derive(Serialize)]
struct Answer {
    prompt: String,
    seed: u64,
    #[serde(flatten)]
    completion: Completion,
}

#[derive(Serialize)]
struct Answers {
    results: Vec<Answer>,
}

/// How every prompt is answered.
struct RequestSettings {
    config: GenerateConfig,
    schema: Option<JsonSchema>,
}

impl RequestSettings {
    fn request(&self, tokens: Vec<u32>) -> Request {
        let request = Request::new(tokens, self.config.clone());
        match &self.schema {
            Some(schema) => request.with_schema(schema),
            None => request,
        }
    }
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut prompt = String::new();
        if self.prompts.is_none() {
            prompt = self.input.read(&self.reading.options(), terminal)?;
        }
        let model = self.model.load(terminal)?;
        let draft = self.draft.load(&self.model, &model, terminal)?;
        let engine = self
            .draft
            .engine(&model, draft.as_ref(), self.batch_size.into())?;
        let settings = RequestSettings {
            config: self.sampling.config(&model),
            schema: self.sampling.schema(&model)?,
        };
        match &self.prompts {
            Some(path) => self.answer_file(path, engine, &settings, terminal),
            None => self.answer(prompt, engine, &settings, terminal),
        }
    }

    fn answer(
        &self,
        prompt: String,
        mut engine: Engine,
        settings: &RequestSettings,
        terminal: &Terminal,
    ) -> Result<()> {
        let model = engine.model();
        let tokens = if self.raw {
            model.tokenizer().encode_prompt(&prompt)
        } else {
            model.prompt(&prompt, self.sampling.system.as_deref())
        }?;
        let mut show = |_, piece: &str| {
            if !self.json {
                terminal.print(piece);
            }
        };
        let requests = vec![settings.request(tokens)];
        let completion =
            process::gracefully(|| engine.complete(requests, &mut show, terminal))?.remove(0);
        let summary = summary(&completion, settings.schema.is_some());
        if self.json {
            terminal.print_json(&Answer {
                prompt,
                seed: settings.config.seed,
                completion,
            })
        } else {
            terminal.print("\n")
        }
        terminal.note(&summary);
        Ok(())
    }

    fn answer_file(
        &self,
        path: &Path,
        engine: Engine,
        settings: &RequestSettings,
        terminal: &Terminal,
    ) -> Result<()> {
        let prompts = engine.model().read_prompts_with(
            path,
            self.sampling.system.as_deref(),
            self.raw,
            &self.reading.options(),
        )?;
        let results = process::gracefully(|| self.answer_all(prompts, engine, settings, terminal))?;
        terminal.clear_progress();
        let cut = results
            .iter()
            .filter(|answer| answer.completion.finish_reason == FinishReason::Length)
            .count();
        terminal.note(&format!(
            "{} answers, of which {cut} reached --max-tokens",
            results.len()
        ));
        if self.json {
            terminal.print_json(&Answers { results });
        }
        Ok(())
    }

    /// Starts a prompt whenever an answer ends, and shows the answers in the file's order.
    fn answer_all(
        &self,
        prompts: Vec<(String, Vec<u32>)>,
        mut engine: Engine,
        settings: &RequestSettings,
        terminal: &Terminal,
    ) -> Result<Vec<Answer>> {
        let total = prompts.len() as u64;
        let mut prompts = prompts.into_iter();
        let mut running = BTreeMap::new();
        let mut finished = BTreeMap::new();
        let mut results = Vec::new();
        loop {
            while running.len() < self.batch_size.into()
                && !terminal.interrupted()
                && let Some((text, tokens)) = prompts.next()
            {
                running.insert(engine.add(settings.request(tokens))?, text);
                terminal.advance(
                    Task::Generate,
                    (results.len() + finished.len()) as u64,
                    total,
                    "",
                );
            }
            if running.is_empty() {
                return Ok(results);
            }
            let updates = if terminal.interrupted() {
                engine.cancel_all()
            } else {
                engine.step(terminal)
            };
            for update in updates {
                if let Some(completion) = update.outcome.transpose()? {
                    let answer = Answer {
                        prompt: running.remove(&update.id).unwrap_or_default(),
                        seed: settings.config.seed,
                        completion,
                    };
                    finished.insert(update.id, answer);
                }
            }
            while let Some(first) = finished.first_entry()
                && running.keys().all(|id| id > first.key())
            {
                let answer = first.remove();
                if !self.json {
                    let quoted = answer.prompt.replace('\n', "\n> ");
                    terminal.print_escaped(&format!("> {quoted}\n{}\n\n", answer.completion.text));
                }
                results.push(answer);
            }
        }
    }
}

/// A line on an answer's speed, and on how it ended if it was cut.
pub fn summary(completion: &Completion, has_schema: bool) -> String {
    let Completion {
        prefill_tokens_per_second: prefill,
        decode_tokens_per_second: decode,
        ..
    } = completion;
    let read = completion.prompt_tokens.len();
    let written = completion.tokens.len();
    let guessed = match completion.accepted_tokens {
        0 => String::new(),
        count => format!(", {count} of them guessed"),
    };
    let cut = match completion.finish_reason {
        FinishReason::Length if has_schema => {
            "; stopped at --max-tokens, so the JSON may not be whole"
        }
        FinishReason::Length => "; stopped at --max-tokens",
        _ => "",
    };
    format!(
        "[{read} prompt tokens at {prefill:.0}/s, {written} new at {decode:.1}/s{guessed}{cut}]"
    )
}
