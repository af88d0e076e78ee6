//! `rotary generate`

use std::collections::BTreeMap;
use std::path::PathBuf;

use rotary_lm::{
    Completion, Engine, FinishReason, GenerateConfig, JsonSchema, Prompt, Request, Result, Task,
    Watcher,
};
use serde_json::{Map, json};

use crate::answer::Answer;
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
    /// A text file with one prompt on each line, or any data that training reads. Each answer comes
    /// with its record's other fields.
    #[arg(long, value_name = "FILE", conflicts_with = "prompt")]
    prompts: Option<PathBuf>,
    /// How many of the file's prompts to answer together.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    batch_size: u16,
    /// Go on from the prompt as it is, without the chat template.
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    reading: DataFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let options = self.reading.options(Some(&self.model));
        let mut prompt = String::new();
        if self.prompts.is_none() {
            prompt = self.input.read(&options, terminal)?;
        }
        let model = self.model.load_for_generation(terminal)?;
        let model = model.with_record_format(&options.format)?;
        let size = self.batch_size.into();
        let mut generator = Generator {
            engine: self.draft.engine(&self.model, &model, size, terminal)?,
            config: self.sampling.config(&model),
            schema: self.sampling.schema(&model)?,
            json: self.json,
            terminal,
        };
        if let Some(path) = &self.prompts {
            let prompts = model.read_prompts(path, self.raw, &options, terminal)?;
            let answers = process::gracefully(|| generator.answer_all(prompts, size))?;
            generator.report(&answers);
            return Ok(());
        }
        let tokens = if self.raw {
            model.tokenizer().encode_prompt(&prompt)?
        } else {
            model.prompt(&prompt, None)?
        };
        generator.answer(prompt, tokens)
    }
}

struct Generator<'a> {
    engine: Engine,
    config: GenerateConfig,
    schema: Option<JsonSchema>,
    json: bool,
    terminal: &'a Terminal,
}

impl Generator<'_> {
    fn request(&self, index: usize, tokens: Vec<u32>) -> Request {
        let request = Request::new(tokens, self.config.for_prompt(index));
        match &self.schema {
            Some(schema) => request.with_schema(schema),
            None => request,
        }
    }

    /// Answers one prompt, and shows the text as it comes.
    fn answer(&mut self, prompt: String, tokens: Vec<u32>) -> Result<()> {
        let terminal = self.terminal;
        let requests = vec![self.request(0, tokens)];
        let mut show = |_, piece: &str| {
            if !self.json {
                terminal.print(piece);
            }
        };
        let completion =
            process::gracefully(|| self.engine.complete(requests, &mut show, terminal))?.remove(0);
        let summary = summary(&completion, self.schema.is_some());
        if self.json {
            terminal.print_json(&Answer {
                prompt,
                seed: self.config.seed,
                completion,
                fields: Map::new(),
            })
        } else {
            terminal.print("\n")
        }
        terminal.note(&summary);
        Ok(())
    }

    /// Starts a prompt whenever an answer ends, and shows the answers in the file's order.
    fn answer_all(&mut self, prompts: Vec<Prompt>, batch_size: usize) -> Result<Vec<Answer>> {
        let terminal = self.terminal;
        let total = prompts.len() as u64;
        let mut prompts = prompts.into_iter().enumerate();
        let mut answers = Vec::new();
        // Each request's row in `answers`. Those before the first running row can be shown.
        let mut running = BTreeMap::new();
        let mut shown = 0;
        loop {
            while running.len() < batch_size
                && !terminal.interrupted()
                && let Some((row, prompt)) = prompts.next()
            {
                if !prompt.tokens.is_empty() {
                    running.insert(self.engine.add(self.request(row, prompt.tokens))?, row);
                }
                answers.push(Answer {
                    prompt: prompt.text,
                    fields: prompt.fields,
                    seed: self.config.for_prompt(row).seed,
                    completion: Completion::default(),
                });
                let done = answers.len() - running.len();
                terminal.advance(Task::Generate, done as u64, total, "");
            }
            let ready = running.values().next().copied().unwrap_or(answers.len());
            if !self.json {
                for answer in &answers[shown..ready] {
                    terminal.print_escaped(&answer.to_text());
                }
            }
            shown = ready;
            if running.is_empty() {
                return Ok(answers);
            }
            let updates = if terminal.interrupted() {
                self.engine.cancel_all()
            } else {
                self.engine.step(terminal)
            };
            for update in updates {
                if let Some(completion) = update.outcome.transpose()?
                    && let Some(row) = running.remove(&update.id)
                {
                    answers[row].completion = completion;
                }
            }
        }
    }

    fn report(&self, answers: &[Answer]) {
        let is_at_limit = |own: &&Answer| own.completion.finish_reason == FinishReason::Length;
        let (count, at_limit) = (answers.len(), answers.iter().filter(is_at_limit).count());
        let note = format!("{count} answers, of which {at_limit} reached --max-tokens");
        self.terminal.clear_progress();
        self.terminal.note(&note);
        if self.json {
            let results = Vec::from_iter(answers.iter().map(Answer::to_json));
            self.terminal.print_json(&json!({ "results": results }));
        }
    }
}

/// A line on an answer's speed, and on whether it reached the limit on tokens.
pub fn summary(completion: &Completion, has_schema: bool) -> String {
    let prefill = completion.prefill_tokens_per_second;
    let decode = completion.decode_tokens_per_second;
    let read = completion.prompt_tokens.len();
    let written = completion.tokens.len();
    let speculated = match completion.accepted_tokens {
        0 => String::new(),
        count => format!(", {count} of them speculative"),
    };
    let ending = match completion.finish_reason {
        FinishReason::Length if has_schema => {
            "; reached --max-tokens, so the JSON may not be whole"
        }
        FinishReason::Length => "; reached --max-tokens",
        _ => "",
    };
    format!(
        "[{read} prompt tokens at {prefill:.0}/s, {written} new at {decode:.1}/s{speculated}{ending}]"
    )
}
