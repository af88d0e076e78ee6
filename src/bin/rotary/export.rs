//! `rotary export`

use std::path::PathBuf;

use rotary_lm::{ExportOptions, GgufType, Result, WeightType};

use crate::model_flags::ModelFlags;
use crate::next_steps::plain_name;
use crate::process;
use crate::shell::quoted;
use crate::terminal::{Terminal, invalid};

#[derive(clap::Args)]
pub struct Flags {
    /// The new file. A Modelfile for Ollama is written beside it.
    #[arg(long, value_name = "FILE.gguf")]
    out: PathBuf,
    /// The type of the matrices: f16, bf16, q8_0 or q4_0.
    #[arg(long = "type", value_name = "TYPE", default_value_t)]
    kind: GgufType,
    /// Export even if llama.cpp or Ollama cannot prompt the model, or decode, as rotary does.
    #[arg(long)]
    allow_differences: bool,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        if self.model.dtype != WeightType::Auto {
            let message = "export takes the file's type from --type; leave --dtype out";
            return Err(invalid(message));
        }
        let model = self.model.load(terminal)?;
        let mut options = ExportOptions::default();
        options.kind = self.kind;
        options.allow_differences = self.allow_differences;
        let modelfile = process::gracefully(|| model.export_gguf(&self.out, options, terminal))?;
        terminal.clear_progress();
        let out = self.out.display().to_string();
        if self.json {
            let modelfile = modelfile.display().to_string();
            let kind = self.kind.to_string();
            terminal
                .print_json(&serde_json::json!({"out": out, "modelfile": modelfile, "type": kind}));
            return Ok(());
        }
        let name = plain_name(&self.out);
        let system = model.record_format().system.as_ref();
        let mut flags = system.map_or(String::new(), |text| format!(" -sys {}", quoted(text)));
        for stop in model.generation_defaults().stop {
            flags += &format!(" -r {}", quoted(&stop));
        }
        terminal.print_escaped(&format!(
            "wrote {out} and {}. Run it with llama.cpp:\n  llama-cli -m {}{flags}\nor with Ollama:\n  ollama create {name} -f {}\n  ollama run {name}\n",
            modelfile.display(),
            quoted(&self.out),
            quoted(&modelfile)
        ));
        Ok(())
    }
}
