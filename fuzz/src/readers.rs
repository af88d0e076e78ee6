//! Feeds bytes to each reader of this project. A reader may refuse them, but never panic or hang.
//!
//! An input is a file name from [`NAMES`], a line break, and the file's content.
#![no_main]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{
    Backend, Checkpoint, DataOptions, LoadOptions, Pretrained, Record, RecordFormat, Source,
    TrainConfig,
};

const NAMES: [&str; 16] = [
    "a.gguf",
    "a.txt",
    "a.jsonl",
    "a.csv",
    "a.parquet",
    "a.toml",
    "format",
    "listing",
    "rotary_data.json",
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "adapter_config.json",
    "rotary_adapter.json",
    INDEX,
];
const INDEX: &str = "model.safetensors.index.json";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// One folder that is both a model and its adapter.
static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| gather(&["models/chat", "tokenizers/byte-level", "adapters/chat-lora"]));

static SHARDED: LazyLock<PathBuf> = LazyLock::new(|| gather(&["models/qwen3"]));

static MODEL: LazyLock<Pretrained> = LazyLock::new(|| load().unwrap());

/// Where the hub's cache keeps its description of the data set `a/b`.
static LISTING: LazyLock<PathBuf> = LazyLock::new(|| {
    let cache = gather(&[]);
    let folder = cache.join("datasets--a--b/.listings");
    fs::create_dir_all(&folder).unwrap();
    // SAFETY: no other thread reads the environment.
    unsafe { std::env::set_var("HF_HUB_CACHE", cache) };
    folder.join(format!("{COMMIT}.json"))
});

fn fixture(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    folder.join("../tests/fixtures").join(name)
}

fn records(path: &Path, format: RecordFormat) -> rotary_lm::Result<()> {
    let mut options = DataOptions::default().with_format(format);
    options.offline = true;
    Record::read_all_with(path, &options).map(drop)
}

fn set_up() {
    rotary_lm::set_threads(1).unwrap();
    LazyLock::force(&LISTING);
    // The reader of Parquet makes errors of that crate's panics, which the fuzzer's hook would abort
    // on. One that is not caught still aborts.
    std::panic::set_hook(Box::new(|panic| {
        let file = panic.location().map_or("", |place| place.file());
        if !file.contains("/parquet-") {
            eprintln!("{panic}");
        }
    }));
}

fn gather(fixtures: &[&str]) -> PathBuf {
    let folder = tempfile::tempdir().unwrap().keep();
    for name in fixtures {
        for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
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
        "a.txt" | "a.jsonl" | "a.csv" | "a.parquet" => {
            let format = RecordFormat::default().with_column("prompt", "id");
            let _ = records(
                path,
                format.with_completion(r#"{"a": {note}, "b": "{price.0}"}"#),
            );
            let _ = records(path, RecordFormat::default());
            let _ = MODEL.read_prompts(path, false, &DataOptions::default(), &());
            MODEL
                .perplexity(
                    path,
                    &PerplexityConfig::new().with_max_windows(Some(1)),
                    &(),
                )
                .map(drop)
        }
        "format" => {
            let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
            let format = RecordFormat::default().with_prompt(text);
            format.format_prompt(r#"{"id": "é"}"#);
            records(&fixture("tables/rows.jsonl"), format)
        }
        "listing" => {
            let [_, subset, _] = ["", "/en", ":test"].map(|part| {
                let name = format!("hf:a/b{part}@{COMMIT}");
                records(name.as_ref(), RecordFormat::default())
            });
            subset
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

libfuzzer_sys::fuzz_target!(init: set_up(), |input: &[u8]| {
    let split = |name: &&'static str| Some((*name, input.strip_prefix(name.as_bytes())?.strip_prefix(b"\n")?));
    let Some((name, content)) = NAMES.iter().find_map(split) else { return };
    LazyLock::force(&MODEL);
    let path = match name {
        INDEX => SHARDED.join(name),
        "listing" => LISTING.clone(),
        _ => FOLDER.join(name),
    };
    let original = fs::read(&path);
    fs::write(&path, content).unwrap();
    let _ = read(name, &path);
    original.map_or_else(|_| fs::remove_file(&path), |original| fs::write(&path, original)).unwrap();
});
