//! `rotary generate`

use std::iter::repeat_n;
use std::path::PathBuf;

use rotary_lm::{
    AnswerOptions, Completion, Engine, FinishReason, Prompt, RequestBuilder, Result, Task, Watcher,
};
use serde_json::json;

use crate::answer::{Answer, likeliest_choices};
use crate::choice_flags::ChoiceFlags;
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
    /// Write the prompts' rows and columns to this new .csv, .xlsx or .jsonl file, with each answer beside
    /// them. After an interruption, the same command goes on.
    #[arg(
        long,
        value_name = "FILE",
        requires = "prompts",
        conflicts_with = "prompt"
    )]
    out: Option<PathBuf>,
    /// The answers to each prompt. Above 1, a greedy model samples at a temperature of 1.
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    samples: u16,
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
    choices: ChoiceFlags,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let options = self.options();
        let reading = &options.data_options;
        let mut prompt = Prompt::default();
        if self.prompts.is_none() {
            prompt.text = self.input.read(reading, terminal)?;
        }
        self.out.iter().try_for_each(Engine::check_answers_path)?;
        let model = self.model.load_for_generation(terminal)?;
        let model = model.with_record_format(&reading.format)?;
        let mut engine =
            self.draft
                .engine(&self.model, &model, self.batch_size.into(), terminal)?;
        if let (Some(prompts), Some(out)) = (&self.prompts, &self.out) {
            let answered =
                process::gracefully(|| engine.answer_file(prompts, out, &options, terminal))?;
            terminal.report(&answered, self.json);
            return Ok(());
        }

        let mut generator = Generator {
            engine,
            builder: RequestBuilder::new(&model, &options)?,
            has_schema: options.json_schema.is_some(),
            json: self.json,
            terminal,
        };
        if let Some(path) = &self.prompts {
            return generator.answer_all(&model.read_prompts(path, self.raw, reading, terminal)?);
        }
        prompt.tokens = if self.raw {
            model.tokenizer().encode_prompt(&prompt.text)?
        } else {
            model.prompt(&prompt.text, None)?
        };
        match self.samples {
            1 => generator.answer(&prompt),
            _ => generator.answer_all(&[prompt]),
        }
    }

    fn options(&self) -> AnswerOptions {
        let mut options = AnswerOptions::default();
        options.sampling = self.sampling.options();
        options.samples = Some(self.samples.into());
        options.raw = self.raw;
        options.json_schema.clone_from(&self.sampling.json_schema);
        options.data_options = self.reading.options(Some(&self.model));
        self.choices.apply(&mut options.data_options.format);
        options
    }
}

struct Generator<'a> {
    engine: Engine,
    builder: RequestBuilder,
    has_schema: bool,
    json: bool,
    terminal: &'a Terminal,
}

impl Generator<'_> {
    /// Answers one prompt, and shows the text as it comes.
    fn answer(&mut self, prompt: &Prompt) -> Result<()> {
        let terminal = self.terminal;
        let requests = vec![self.builder.request(0, prompt.tokens.clone(), &[])?];
        let mut show = |_, piece: &str| {
            if !self.json {
                terminal.print(piece);
            }
        };
        let completion =
            process::gracefully(|| self.engine.complete(requests, &mut show, terminal))?.remove(0);
        let summary = summary(&completion, self.has_schema);
        if self.json {
            terminal.print_json(&Answer::new(prompt, self.builder.config().seed, completion))
        } else {
            terminal.print("\n")
        }
        terminal.note(&summary);
        Ok(())
    }

    /// Shows the answers in the order of the prompts.
    fn answer_all(&mut self, prompts: &[Prompt]) -> Result<()> {
        let (builder, terminal) = (&self.builder, self.terminal);
        let rows = Vec::from_iter(
            prompts
                .iter()
                .flat_map(|prompt| repeat_n(prompt, builder.samples())),
        );
        let requests = rows.iter().enumerate().map(|(index, prompt)| {
            let request = || builder.request(index, prompt.tokens.clone(), &prompt.choices);
            (!prompt.tokens.is_empty()).then(request).transpose()
        });
        let mut results = Vec::new();
        let (mut count, mut at_limit) = (0, 0);
        let mut show = |completion: Completion| {
            at_limit += usize::from(completion.finish_reason == FinishReason::Length);
            let answer = Answer::new(
                rows[count],
                builder.config().for_prompt(count).seed,
                completion,
            );
            if self.json {
                results.push(answer.to_json());
            } else {
                terminal.print_escaped(&answer.to_text());
            }
            count += 1;
            terminal.advance(Task::Generate, count as u64, rows.len() as u64, "");
            Ok(())
        };
        process::gracefully(|| self.engine.complete_each(requests, &mut show, terminal))?;
        terminal.clear_progress();
        terminal.note(&format!(
            "{count} answers, of which {at_limit} reached --max-tokens"
        ));
        if self.json {
            terminal.print_json(&json!({ "results": results }));
        }
        Ok(())
    }
}

/// A line on an answer's speed, and on whether it reached the limit on tokens. Under choices, it has the
/// likeliest with their probabilities.
pub fn summary(completion: &Completion, has_schema: bool) -> String {
    if !completion.choices.is_empty() {
        return likeliest_choices(completion);
    }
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
