//! `rotary merge`

use std::path::PathBuf;

use rotary_lm::{FloatType, Result, WeightType};

use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::{Terminal, invalid};

#[derive(clap::Args)]
pub struct Flags {
    /// A new or empty folder for the model.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// f32, bf16 or f16 [default: that of --dtype; or else f32 with an adapter, and the model's own
    /// type without].
    #[arg(long, value_name = "DTYPE")]
    save_dtype: Option<FloatType>,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelFlags,
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let ending = self.out.extension().unwrap_or_default();
        if ending.eq_ignore_ascii_case("gguf") {
            let message = "merge writes a safetensors folder; for a GGUF file, use `rotary export`";
            return Err(invalid(message));
        }
        let dtype = self.model.dtype;
        if dtype.is_quantized() && self.model.adapter.is_empty() {
            let message = format!(
                "merge writes floats, so --dtype {dtype} would only lose precision; leave it out"
            );
            return Err(invalid(message));
        }
        let float = match dtype {
            WeightType::Float(float) => self.save_dtype.or(Some(float)),
            _ => self.save_dtype,
        };
        let model = self.model.load(terminal)?;
        process::gracefully(|| model.save(&self.out, float))?;
        let out = self.out.display().to_string();
        if self.json {
            terminal.print_json(&serde_json::json!({ "out": out }))
        } else {
            terminal.print_escaped(&format!("wrote {out}\n"))
        }
        Ok(())
    }
}
