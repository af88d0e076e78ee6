//! `rotary chat`

use rotary_lm::{Chat, Error, Result, Watcher};

use crate::draft_flags::DraftFlags;
use crate::line_editor::Turns;
use crate::model_flags::ModelFlags;
use crate::sampling_flags::SamplingFlags;
use crate::terminal::Terminal;
use crate::{generate, process};

const HELP: &str = "\
/help          show this
/reset         start the conversation again
/exit, Ctrl-D  leave
Ctrl-C         stop an answer, or drop what is typed
Up, Down       go through earlier turns; Ctrl-R searches them
Ctrl-V Ctrl-J  start a new line. A pasted block is one turn, which Enter sends";

#[derive(clap::Args)]
pub struct Flags {
    /// The first message, before those from standard input.
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system turn [default: the one that the model was trained with].
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

impl Flags {
    pub fn run(mut self, terminal: &Terminal) -> Result<()> {
        let model = self.model.load_for_generation(terminal)?;
        let engine = self.draft.engine(&self.model, &model, 1, terminal)?;
        let mut config = self.sampling.config(&model);
        let mut chat = Chat::on(engine, self.system.as_deref())?;
        let schema = self.sampling.schema(&model)?;
        let has_schema = schema.is_some();
        if let Some(schema) = schema {
            chat = chat.with_schema(schema);
        }
        let mut turns = Turns::open()?;
        if turns.is_typed() {
            terminal.note("Ctrl-C stops an answer, Ctrl-D leaves, and /help has the rest.");
        }
        while !terminal.interrupted() {
            let turn = match self.prompt.take() {
                Some(first) => Some(first),
                None => turns.read(terminal)?,
            };
            let Some(turn) = turn else { break };
            match turn.trim() {
                "" => {}
                "/exit" | "/quit" => break,
                "/help" => terminal.note(HELP),
                "/reset" => chat.reset(),
                word if turns.is_typed() && is_like_a_command(word) => {
                    terminal.note(&format!("there is no command {word}; /help lists them"));
                }
                _ => {
                    let answer = process::gracefully(|| {
                        chat.send(&turn, &config, &mut |piece| terminal.print(piece), terminal)
                    });
                    let answer = match answer {
                        // Someone at a terminal can put the turn in other words.
                        Err(error @ Error::Invalid(_)) if turns.is_typed() => {
                            terminal.advise(&error.diagnostic());
                            continue;
                        }
                        answer => answer?,
                    };
                    terminal.print("\n");
                    terminal.note(&generate::summary(&answer, has_schema));
                    config.seed = config.seed.wrapping_add(1);
                    if turns.is_typed() {
                        process::forget_interrupt();
                    }
                }
            }
        }
        Ok(())
    }
}

fn is_like_a_command(turn: &str) -> bool {
    let name = turn.strip_prefix('/');
    name.is_some_and(|name| name.bytes().all(|byte| byte.is_ascii_alphabetic()))
}
