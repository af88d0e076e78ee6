//! Feeds bytes to each reader that this project wrote. A reader may refuse them, but never panic or hang.
//!
//! An input is a file name from [`NAMES`], a line break, and the file's content.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rotary_lm::{Backend, LoadOptions, Pretrained, TrainConfig};

const NAMES: [&str; 9] = [
    "a.jsonl",
    "a.csv",
    "a.toml",
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "rotary_adapter.json",
];

/// One folder that is both a model and its adapter.
static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap().keep();
    for part in ["models/chat", "tokenizers/byte-level", "adapters/chat-lora"] {
        let from = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures").join(part);
        for file in fs::read_dir(from).unwrap().map(Result::unwrap) {
            fs::copy(file.path(), folder.join(file.file_name())).unwrap();
        }
    }
    folder
});

static MODEL: LazyLock<Pretrained> = LazyLock::new(|| load().unwrap());

fn options() -> LoadOptions {
    LoadOptions::new(&*FOLDER).with_adapter(&*FOLDER)
}

fn load() -> rotary_lm::Result<Pretrained> {
    Pretrained::load(&options(), &Backend::Flex.open()?.device, &())
}

fn read(name: &str, path: &Path) -> rotary_lm::Result<()> {
    match name {
        "a.jsonl" | "a.csv" => MODEL.read_prompts(path, None, false).map(drop),
        "a.toml" => TrainConfig::open(path).map(drop),
        "config.json" | "rotary_adapter.json" => load()?.decoder().log_probs(&[1, 2]).map(drop),
        _ => load()?.prompt("a", Some("b")).map(drop),
    }
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let split = |name: &&'static str| Some((*name, input.strip_prefix(name.as_bytes())?.strip_prefix(b"\n")?));
    let Some((name, content)) = NAMES.iter().find_map(split) else { return };
    LazyLock::force(&MODEL);
    let path = FOLDER.join(name);
    let original = fs::read(&path);
    fs::write(&path, content).unwrap();
    let _ = read(name, &path);
    original.map_or_else(|_| fs::remove_file(&path), |original| fs::write(&path, original)).unwrap();
});
