//! `rotary merge`

use std::path::PathBuf;

use rotary_lm::{Error, FloatType, Result};

use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// A new or empty folder for the model.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// f32, bf16 or f16 [default: f32 with an adapter, and the model's own type without].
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
            return Err(Error::Invalid(
                "merge writes a safetensors folder; for a GGUF file, use `rotary export`"
                    .to_owned(),
            ));
        }
        let dtype = self.model.dtype;
        if dtype.is_quantized() {
            return Err(Error::Invalid(format!(
                "merge writes floats, so --dtype {dtype} would only lose precision; leave it out"
            )));
        }
        let model = self.model.load_to_write(terminal)?;
        process::gracefully(|| model.save(&self.out, self.save_dtype))?;
        let out = self.out.display().to_string();
        if self.json {
            terminal.print_json(&serde_json::json!({ "out": out }))
        } else {
            terminal.print_escaped(&format!("wrote {out}\n"))
        }
        Ok(())
    }
}
