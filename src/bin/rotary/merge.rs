//! `rotary merge`

use std::path::PathBuf;

use rotary_lm::{Error, FloatType, Result, WeightType};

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
    pub fn run(mut self, terminal: &Terminal) -> Result<()> {
        if self.model.dtype == WeightType::Q8 {
            return Err(Error::Invalid(
                "merge writes floats, so --dtype q8 would only lose precision; leave it out".into(),
            ));
        }
        // The result is made from the file's own weights, however they might be held.
        self.model.dtype = WeightType::Auto;
        let model = self.model.load(terminal)?;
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
