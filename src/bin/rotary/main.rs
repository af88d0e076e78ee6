//! The `rotary` program. Each verb is one small file: flags in, a library call, output.

mod answer;
mod chat;
mod choice_flags;
mod context;
mod data_flags;
mod draft_flags;
mod evaluate;
mod export;
mod finetune;
mod generate;
mod input;
mod inspect;
mod line_editor;
mod merge;
mod model_flags;
mod next_steps;
mod objective_flags;
mod passkey;
mod perplexity;
mod process;
mod sampling_flags;
mod serve;
mod settings;
mod shell;
mod terminal;
mod train;
mod training_flags;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};
use rotary_lm::{Error, Result};
use terminal::Terminal;

/// Train, fine-tune, extend and run small LLaMA-style models.
#[derive(Parser)]
#[command(name = "rotary", version, max_term_width = 110)]
enum Verb {
    /// Answer a prompt, or a file of prompts.
    #[command(after_help = example("generate -m HuggingFaceTB/SmolLM2-135M-Instruct -p \"Why is the sea salty?\""))]
    Generate(generate::Flags),
    /// Talk with a model.
    #[command(after_help = example("chat -m HuggingFaceTB/SmolLM2-135M-Instruct --system \"Answer briefly.\""))]
    Chat(chat::Flags),
    /// Answer OpenAI's clients over HTTP.
    #[command(after_help = example("serve -m HuggingFaceTB/SmolLM2-135M-Instruct --adapter captain=runs/captain"))]
    Serve(serve::Flags),
    /// Score a text or a set of records.
    #[command(after_help = example("perplexity -m HuggingFaceTB/SmolLM2-135M --data book.txt --seq-len 1024"))]
    Perplexity(perplexity::Flags),
    /// Train a new model from random weights.
    #[command(after_help = example("train --config tiny --data book.txt --out runs/tiny"))]
    Train(train::Flags),
    /// Fine-tune a model, with LoRA or fully.
    #[command(after_help = example("finetune -m HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --out runs/mine"))]
    Finetune(Box<finetune::Flags>),
    /// Answer held-out records, and count how many answers are right.
    #[command(after_help = example("evaluate --adapter runs/mine --out misses.csv"))]
    Evaluate(evaluate::Flags),
    /// Write a full model with an adapter merged in, or with other RoPE settings.
    #[command(after_help = example("merge --adapter runs/mine --out models/mine --save-dtype bf16"))]
    Merge(merge::Flags),
    /// Write a GGUF file for llama.cpp and Ollama, with any adapter merged in.
    #[command(after_help = example("export --adapter runs/mine --out mine.gguf --type q8_0"))]
    Export(export::Flags),
    /// Compare RoPE scalings on a long text, and recommend one.
    #[command(after_help = example("context -m HuggingFaceTB/SmolLM2-135M --data book.txt --seq-len 16384 --out report"))]
    Context(context::Flags),
    /// Test whether a model finds a number buried in a long prompt.
    #[command(after_help = example("passkey -m HuggingFaceTB/SmolLM2-135M --lengths 1024,4096 --depths 0.1,0.9"))]
    Passkey(passkey::Flags),
    /// Show a model's sizes, RoPE settings and memory.
    #[command(after_help = example("inspect -m HuggingFaceTB/SmolLM2-135M --dtype q8"))]
    Inspect(inspect::Flags),
    /// Print a completion script for a shell.
    #[command(after_help = example("completions bash > ~/.local/share/bash-completion/completions/rotary"))]
    Completions {
        /// The shell.
        shell: clap_complete::Shell,
    },
}

fn example(arguments: &str) -> String {
    format!("Example:\n  rotary {arguments}")
}

impl Verb {
    fn run(self, terminal: &Terminal) -> Result<()> {
        match self {
            Self::Generate(flags) => flags.run(terminal),
            Self::Chat(flags) => flags.run(terminal),
            Self::Serve(flags) => flags.run(terminal),
            Self::Perplexity(flags) => flags.run(terminal),
            Self::Train(flags) => flags.run(terminal),
            Self::Finetune(flags) => flags.run(terminal),
            Self::Evaluate(flags) => flags.run(terminal),
            Self::Merge(flags) => flags.run(terminal),
            Self::Export(flags) => flags.run(terminal),
            Self::Context(flags) => flags.run(terminal),
            Self::Passkey(flags) => flags.run(terminal),
            Self::Inspect(flags) => flags.run(terminal),
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "rotary", &mut script);
                terminal.print(String::from_utf8_lossy(&script));
                Ok(())
            }
        }
    }
}

fn main() -> ExitCode {
    if !cfg!(windows) {
        return run();
    }
    // Windows gives the main thread 1 MiB of stack, where the others give it 8.
    let thread = std::thread::Builder::new().stack_size(8 << 20).spawn(run);
    let status = thread.ok().and_then(|thread| thread.join().ok());
    status.unwrap_or(ExitCode::FAILURE)
}

fn run() -> ExitCode {
    let command = Verb::command()
        .mut_subcommand("train", train::with_config_defaults)
        .mut_subcommand("evaluate", evaluate::with_many_adapters)
        .mut_subcommand("serve", serve::with_many_adapters);
    let verb = Verb::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit());
    let terminal = Terminal::default();
    process::set_up();
    let result = process::without_panics(|| verb.run(&terminal));
    terminal.clear_progress();
    match result.and(terminal.output_result()) {
        Ok(()) | Err(Error::Interrupted) => {
            ExitCode::from(process::signal().map_or(0, |number| 128 + number))
        }
        Err(error) => {
            terminal.error(&error.diagnostic());
            ExitCode::FAILURE
        }
    }
}
