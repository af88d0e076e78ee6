//! Feeds bytes to each reader that this project wrote. A reader may refuse them, but never panic or hang.
//!
//! An input is a file name from [`NAMES`], a line break, and the file's content.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{Backend, Checkpoint, LoadOptions, Pretrained, Source, TrainConfig};

const NAMES: [&str; 12] = [
    "a.gguf",
    "a.txt",
    "a.jsonl",
    "a.csv",
    "a.toml",
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "rotary_adapter.json",
    INDEX,
];
const INDEX: &str = "model.safetensors.index.json";

/// One folder that is both a model and its adapter.
static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| gather(&["models/chat", "tokenizers/byte-level", "adapters/chat-lora"]));

static SHARDED: LazyLock<PathBuf> = LazyLock::new(|| gather(&["models/qwen3"]));

static MODEL: LazyLock<Pretrained> = LazyLock::new(|| load().unwrap());

fn gather(fixtures: &[&str]) -> PathBuf {
    let folder = tempfile::tempdir().unwrap().keep();
    for fixture in fixtures {
        let from = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("../tests/fixtures")
            .join(fixture);
        for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
    folder
}

fn options() -> LoadOptions {
    LoadOptions::new(&*FOLDER).with_adapter(&*FOLDER)
}

fn load() -> rotary_lm::Result<Pretrained> {
    Pretrained::load(&options(), &Backend::Flex.open()?.device, &())
}

fn read(name: &str, path: &Path) -> rotary_lm::Result<()> {
    match name {
        "a.txt" | "a.jsonl" | "a.csv" => {
            let _ = MODEL.read_prompts(path, None, false);
            MODEL
                .perplexity(
                    path,
                    &PerplexityConfig::new().with_max_windows(Some(1)),
                    &(),
                )
                .map(drop)
        }
        INDEX => Checkpoint::open(&Source::new(&*SHARDED), &()).map(drop),
        "a.gguf" => {
            let device = Backend::Flex.open()?.device;
            let model = Pretrained::load(&LoadOptions::new(path), &device, &())?;
            model.decoder().log_probs(&[1, 2])?;
            model.prompt("a", Some("b")).map(drop)
        }
        "a.toml" => TrainConfig::open(path).map(drop),
        "config.json" | "rotary_adapter.json" => load()?.decoder().log_probs(&[1, 2]).map(drop),
        _ => load()?.prompt("a", Some("b")).map(drop),
    }
}

libfuzzer_sys::fuzz_target!(init: rotary_lm::set_threads(1).unwrap(), |input: &[u8]| {
    let split = |name: &&'static str| Some((*name, input.strip_prefix(name.as_bytes())?.strip_prefix(b"\n")?));
    let Some((name, content)) = NAMES.iter().find_map(split) else { return };
    LazyLock::force(&MODEL);
    let path = if name == INDEX { &SHARDED } else { &FOLDER }.join(name);
    let original = fs::read(&path);
    fs::write(&path, content).unwrap();
    let _ = read(name, &path);
    original.map_or_else(|_| fs::remove_file(&path), |original| fs::write(&path, original)).unwrap();
});
