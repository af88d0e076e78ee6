//! The flags that say which model to load, and on what.

use std::path::{Path, PathBuf};

use clap::{ArgAction, Args};
use rotary_lm::burn::tensor::Device;
use rotary_lm::{
    Backend, CacheDtype, ChatTemplate, Compute, LoadOptions, Placement, Pretrained, Ranks, Result,
    RopeOverride, ScalingKind, Source, Watcher, WeightType,
};
use serde_json::{Map, Value};

use crate::terminal::Terminal;

#[derive(Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// A Hugging Face folder, hub name or address, or a GGUF file (on the hub, OWNER/NAME/FILE.gguf).
    /// With --adapter it defaults to the adapter's base.
    #[arg(short, long, required_unless_present = "adapter")]
    pub model: Option<PathBuf>,
    /// A PEFT LoRA adapter: a folder or a hub name.
    // Only `serve` and `evaluate` let it be given more than once.
    #[arg(long, value_name = "DIR", action = ArgAction::Set)]
    pub adapter: Vec<PathBuf>,
    /// Apply the adapter even if it was trained on other weights.
    #[arg(long, requires = "adapter")]
    any_base: bool,
    /// A branch, tag or commit of the model on the hub.
    #[arg(long, requires = "model")]
    revision: Option<String>,
    /// Use only the hub's cache, as HF_HUB_OFFLINE=1 does.
    #[arg(long)]
    pub offline: bool,
    /// Ask the hub for a newer commit than the cached one.
    #[arg(long, conflicts_with = "offline")]
    pub refresh: bool,
    /// Leave out the formats and the system turn that the model was trained with.
    #[arg(long)]
    forget_format: bool,
    /// Leave out the model's generation settings that ban or force tokens, or ask for beam search.
    #[arg(long)]
    plain_decoding: bool,
    /// How frozen weights are held: auto (as in the file, or as when the adapter was trained), f32, bf16, f16, q8 or q4.
    #[arg(long, default_value_t)]
    pub dtype: WeightType,
    /// The KV cache's type: auto, f32, f16 or q8. To generate, auto takes 16 bits unless the weights or --compute are f32.
    #[arg(long, value_name = "TYPE", default_value_t)]
    pub cache_dtype: CacheDtype,
    #[command(flatten)]
    template: TemplateFlags,
    #[command(flatten)]
    rope: RopeFlags,
    #[command(flatten)]
    pub machine: MachineFlags,
}

#[derive(Args)]
#[command(
    next_help_heading = "RoPE (in Gemma only the layers without a window; `rotary inspect` lists them)"
)]
pub struct RopeFlags {
    /// Replace the base.
    #[arg(long, alias = "rope-freq-base", value_name = "N")]
    rope_base: Option<f64>,
    /// self-extend, which reads any length and changes nothing inside the model's own; or none,
    /// linear, ntk, dynamic, yarn or llama3, to replace the scaling.
    #[arg(long, value_name = "KIND")]
    rope_scaling: Option<ScalingKind>,
    /// The scaling's factor: how many times the trained length to reach. self-extend takes none.
    #[arg(long, value_name = "F")]
    rope_scale: Option<f64>,
    /// Under self-extend, how many of the nearest tokens keep their true distance [default: a
    /// quarter of the model's length].
    #[arg(long, value_name = "TOKENS")]
    rope_window: Option<usize>,
    /// Remove a model's or an adapter's own self-extend, and keep its frequencies.
    #[arg(long)]
    no_self_extend: bool,
    /// Replace the model's maximum length, which --rope-base alone leaves as it is.
    #[arg(long, value_name = "TOKENS")]
    max_length: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Machine")]
pub struct MachineFlags {
    /// auto, flex, ndarray, wgpu, tch, cuda or rocm, if it is in this build.
    #[arg(long, default_value_t)]
    backend: Backend,
    /// cpu or a GPU's number; for tch also cuda:N or mps; for wgpu also discrete:N or integrated:N.
    #[arg(long)]
    device: Option<String>,
    /// CPU threads [default: the physical cores, without efficiency cores].
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The CPU kernels' instruction set: amx, avx512, avx-vnni, avx2, i8mm, neon or portable
    /// [default: the best available].
    #[arg(long, value_name = "SET")]
    simd: Option<String>,
    /// The compute dtype of the matmuls: auto, f32, bf16, f16 or int8 [default: auto, which is int8 for
    /// training, int8 or bf16 for generating where that is faster, and f32 for a model in f32].
    #[arg(long, value_name = "TYPE")]
    pub compute: Option<Compute>,
}

impl RopeFlags {
    pub fn changes(&self) -> RopeOverride {
        let mut rope = RopeOverride::default();
        rope.base = self.rope_base;
        rope.scaling = self.rope_scaling;
        rope.scale = self.rope_scale;
        rope.window = self.rope_window;
        rope.no_self_extend = self.no_self_extend;
        rope.max_length = self.max_length;
        rope
    }
}

impl MachineFlags {
    /// Starts the backend and says what it is.
    pub fn open(&self, ranks: &Ranks, terminal: &Terminal) -> Result<Device> {
        let threads = self.threads.map_or_else(|| ranks.cores(), usize::from);
        rotary_lm::set_threads(threads)?;
        if let Some(name) = &self.simd {
            rotary_lm::set_instruction_set(name)?;
        }
        let opened = self.backend.open_on(&match &self.device {
            Some(name) => Placement::Named(name.clone()),
            None => Placement::Any(ranks.local_rank()),
        })?;
        crate::process::forget_panics();
        for reason in &opened.passed_over {
            terminal.note(&format!("passed over: {reason}"));
        }
        let threads = format!(", {threads} thread{}", if threads == 1 { "" } else { "s" });
        let detail = match opened.backend {
            Backend::Flex | Backend::NdArray => {
                format!("{threads}, {}", rotary_lm::instruction_set())
            }
            Backend::Tch if !opened.is_gpu => threads,
            _ => String::new(),
        };
        let mut note = format!("running on {} ({}{detail})", opened.backend, opened.name);
        if ranks.size() > 1 {
            note += &format!(", as one of {} ranks", ranks.size());
        }
        terminal.note(&note);
        Ok(opened.device)
    }
}

impl ModelFlags {
    /// A model or an adapter, to be found as the flags say.
    pub fn source(&self, name: &Path) -> Source {
        let mut source = Source::new(name);
        source.offline = self.offline;
        source.refresh = self.refresh;
        source
    }

    pub fn options(&self) -> Result<LoadOptions> {
        let mut options = LoadOptions::default().with_rope(self.rope.changes());
        options.model = self.model.as_ref().map(|name| self.source(name));
        if let Some(model) = &mut options.model {
            model.revision.clone_from(&self.revision);
        }
        options.adapter = self.adapter.first().map(|name| self.source(name));
        options.template_variables = self.template.variables();
        if let Some(name) = &self.template.chat_template {
            options.chat_template = Some(ChatTemplate::named(name)?);
        }
        options.forget_format = self.forget_format;
        options.plain_decoding = self.plain_decoding;
        options.any_base = self.any_base;
        options.weight_type = self.dtype;
        options.cache_dtype = self.cache_dtype;
        options.compute = self.machine.compute.unwrap_or_default();
        Ok(options)
    }

    /// Loads a model to score text with, or to write. With no flag, float weights compute in f32.
    pub fn load(&self, terminal: &Terminal) -> Result<Pretrained> {
        self.load_with(&self.options()?, terminal)
    }

    pub fn load_for_generation(&self, terminal: &Terminal) -> Result<Pretrained> {
        self.load_with(&self.options()?.for_generation(), terminal)
    }

    fn load_with(&self, options: &LoadOptions, terminal: &Terminal) -> Result<Pretrained> {
        let device = self.machine.open(&Ranks::alone(), terminal)?;
        Pretrained::load(options, &device, terminal)
    }
}

#[derive(Args)]
pub struct TemplateFlags {
    /// The chat template, in place of any that the model has: plain, chatml or a Jinja file.
    #[arg(long, value_name = "TEMPLATE")]
    pub chat_template: Option<PathBuf>,
    /// Set a variable of the template, as in enable_thinking=false. The value is JSON, or else
    /// text. May be repeated.
    #[arg(long, value_name = "KEY=VALUE", value_parser = variable)]
    template_var: Vec<(String, Value)>,
}

impl TemplateFlags {
    pub fn variables(&self) -> Map<String, Value> {
        self.template_var.iter().cloned().collect()
    }
}

fn variable(text: &str) -> Result<(String, Value), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    // As text, Python's `False` would count as true.
    let value = match value {
        "True" => true.into(),
        "False" => false.into(),
        "None" => Value::Null,
        _ => value.parse().unwrap_or_else(|_| value.into()),
    };
    Ok((key.to_owned(), value))
}
