//! `rotary generate`

use std::cell::Cell;
use std::path::{Path, PathBuf};

use rotary_lm::{Completion, FinishReason, Result, Task, Watcher};
use serde::Serialize;

use crate::data_flags::DataFlags;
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

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        match &self.prompts {
            Some(path) => self.answer_file(path, terminal),
            None => self.answer(
                self.input.read(&self.reading.options(), terminal)?,
                terminal,
            ),
        }
    }

    fn answer(&self, prompt: String, terminal: &Terminal) -> Result<()> {
        let model = self.model.load(terminal)?;
        let config = self.sampling.config(&model);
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
        let completion =
            process::gracefully(|| model.generate(&[tokens], &config, &mut show, terminal))?
                .remove(0);
        let speed = speed(&completion);
        if self.json {
            terminal.print_json(&Answer {
                prompt,
                seed: config.seed,
                completion,
            })
        } else {
            terminal.print("\n")
        }
        terminal.note(&speed);
        Ok(())
    }

    fn answer_file(&self, path: &Path, terminal: &Terminal) -> Result<()> {
        let model = self.model.load(terminal)?;
        let config = self.sampling.config(&model);
        let prompts = model.read_prompts_with(
            path,
            self.sampling.system.as_deref(),
            self.raw,
            &self.reading.options(),
        )?;
        let mut results = Vec::new();
        let watcher = OneNote(terminal, Cell::new(false));
        for batch in prompts
            .chunks(self.batch_size.into())
            .take_while(|_| !terminal.interrupted())
        {
            terminal.advance(
                Task::Generate,
                results.len() as u64,
                prompts.len() as u64,
                "",
            );
            let (texts, tokens): (Vec<String>, Vec<Vec<u32>>) = batch.iter().cloned().unzip();
            let completions =
                process::gracefully(|| model.generate(&tokens, &config, &mut |_, _| {}, &watcher))?;
            for (prompt, completion) in texts.into_iter().zip(completions) {
                if !self.json {
                    terminal.print_escaped(&format!(
                        "> {}\n{}\n\n",
                        prompt.replace('\n', "\n> "),
                        completion.text
                    ));
                }
                results.push(Answer {
                    prompt,
                    seed: config.seed,
                    completion,
                });
            }
        }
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
}

pub fn speed(completion: &Completion) -> String {
    let Completion {
        prefill_tokens_per_second: prefill,
        decode_tokens_per_second: decode,
        ..
    } = completion;
    let read = completion.prompt_tokens.len();
    let written = completion.tokens.len();
    let cut = if completion.finish_reason == FinishReason::Length {
        "; stopped at --max-tokens"
    } else {
        ""
    };
    format!("[{read} prompt tokens at {prefill:.0}/s, {written} new at {decode:.1}/s{cut}]")
}

/// Passes on the first warning about length, and not one for every batch.
struct OneNote<'a>(&'a Terminal, Cell<bool>);

impl Watcher for OneNote<'_> {
    fn note(&self, message: &str) {
        if !self.1.replace(true) {
            self.0.note(message);
        }
    }

    fn interrupted(&self) -> bool {
        self.0.interrupted()
    }
}
