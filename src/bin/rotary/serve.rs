//! `rotary serve`

use std::path::{Path, PathBuf};

use clap::{ArgAction, Command, value_parser};
use rotary_lm::{EngineConfig, Pretrained, Ranks, Result, Server, ServerConfig};

use crate::draft_flags::DraftFlags;
use crate::model_flags::ModelFlags;
use crate::process;
use crate::terminal::Terminal;

#[derive(clap::Args)]
pub struct Flags {
    /// The name or address to listen on. 0.0.0.0 opens the server to other machines, and needs --api-key or --no-api-key.
    #[arg(long, default_value_t = ServerConfig::default().host)]
    host: String,
    /// The port; 0 takes any free one.
    #[arg(long, default_value_t = ServerConfig::default().port)]
    port: u16,
    /// Answer only clients that send this key.
    #[arg(
        long,
        value_name = "KEY",
        env = "ROTARY_API_KEY",
        hide_env_values = true
    )]
    api_key: Option<String>,
    /// Let other machines use the server with no key.
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Answer web pages from this origin, such as `http://localhost:3000`. May be repeated.
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// Answer to this name too, such as host.docker.internal. May be repeated.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// What clients call the model [default: --model as it is written, or else "base"].
    #[arg(long)]
    name: Option<String>,
    /// The most answers that continuous batching runs together.
    #[arg(long, default_value_t = EngineConfig::new().max_sequences as u16, value_parser = value_parser!(u16).range(1..))]
    batch_size: u16,
    /// How many answers may run or wait. More are refused with status 429.
    #[arg(long, value_name = "N", default_value_t = ServerConfig::default().max_queue)]
    max_queue: usize,
    /// The most tokens in a prompt and its answer [default: the model's length].
    #[arg(long, value_name = "TOKENS", value_parser = value_parser!(u32).range(2..))]
    max_request_tokens: Option<u32>,
    /// Memory for all KV caches, in MiB [default: half of what is free].
    #[arg(long, value_name = "MIB", value_parser = value_parser!(u32).range(1..))]
    cache_memory: Option<u32>,
    /// How much of that the prefix cache may take, which keeps finished requests for later ones that start the same way. The latest request is always kept until the next.
    #[arg(long, value_name = "MIB", default_value_t = (EngineConfig::new().prefix_bytes >> 20) as u32)]
    prefix_memory: u32,
    #[command(flatten)]
    model: ModelFlags,
    #[command(flatten)]
    draft: DraftFlags,
}

pub fn with_many_adapters(command: Command) -> Command {
    command.mut_arg("adapter", |flag| {
        flag.action(ArgAction::Append).value_name("[NAME=]DIR").help(
            "A PEFT LoRA adapter, which clients choose by NAME, or else by DIR. May be repeated",
        )
    })
}

impl Flags {
    pub fn run(self, terminal: &Terminal) -> Result<()> {
        let mut server = Server::bind(self.config())?;
        let mut names = Vec::new();
        let mut sources = Vec::new();
        for flag in &self.model.adapter {
            let (name, folder) = name_and_folder(flag);
            names.push(name);
            sources.push(self.model.source(&folder));
        }
        let options = self.model.options()?.for_generation();
        let device = self.model.machine.open(&Ranks::alone(), terminal)?;
        let (base, adapted) =
            Pretrained::load_with_adapters(&options, &sources, &device, terminal)?;
        if let Some(draft) = self.draft.load(&self.model, &base, terminal)? {
            server.set_draft(draft);
        }
        for (name, model) in names.iter().zip(adapted) {
            server.add_model(name, model)?;
        }
        let written = self.model.model.as_ref().map(|path| path.to_string_lossy());
        let name = self.name.as_deref().or(written.as_deref());
        server.add_model(name.unwrap_or("base"), base)?;
        process::gracefully(|| server.run(terminal))?;
        process::forget_termination();
        Ok(())
    }

    fn config(&self) -> ServerConfig {
        let bytes = |mebibytes: u32| u64::from(mebibytes) << 20;
        let mut config = ServerConfig::default();
        config.host.clone_from(&self.host);
        config.port = self.port;
        config.api_key.clone_from(&self.api_key);
        config.no_api_key = self.no_api_key;
        config.allowed_origins.clone_from(&self.allow_origin);
        config.allowed_hosts.clone_from(&self.allow_host);
        config.max_queue = self.max_queue;
        config.max_request_tokens = self.max_request_tokens.map(|tokens| tokens as usize);
        config.spell_setting = crate::settings::flag;
        config.engine = EngineConfig::new()
            .with_max_sequences(self.batch_size.into())
            .with_cache_bytes(self.cache_memory.map(bytes))
            .with_prefix_bytes(bytes(self.prefix_memory))
            .with_speculate(!self.draft.no_speculate);
        config
    }
}

/// A folder that exists is taken whole, even with `=` in its name.
fn name_and_folder(flag: &Path) -> (String, PathBuf) {
    let text = flag.to_string_lossy();
    match text.split_once('=') {
        Some((name, folder)) if !flag.exists() => (name.to_owned(), folder.into()),
        _ => (text.into_owned(), flag.to_owned()),
    }
}
