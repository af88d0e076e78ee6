//! Settings: the library names them as data, and only the program knows flags.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{
    Diagnostic, Error, GenerateConfig, LoadOptions, Pretrained, RopeOverride, SamplingOptions,
    Setting, Watcher,
};

use crate::support::*;

#[test]
fn an_error_lists_its_settings_and_can_be_spelled_otherwise() {
    let scratch = Scratch::new();
    let mut rope = RopeOverride::default();
    rope.scale = Some(2.0);
    let options = LoadOptions::new(scratch.model("chat")).with_rope(rope);
    let error = Pretrained::load(&options, &device(), &()).unwrap_err();
    assert_eq!(error.settings(), [Setting::RopeScale, Setting::RopeScaling]);
    let spelled = error.diagnostic().spelled(|own| format!("<{own:?}>"));
    assert_eq!(spelled, "<RopeScale> needs a <RopeScaling>");
    let Error::Invalid(message) = error else {
        panic!("another kind of error: {error}");
    };
    assert!(message.starts_with("`rope.scale` needs"), "{message}");
}

#[test]
fn a_setting_survives_the_file_and_line_that_are_put_before_it() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let late_byte = [
        &b"prompt,completion\n"[..],
        &b"a,b\n".repeat(100),
        b"\xe9,c\n",
    ]
    .concat();
    let cases: [(&str, &[u8], Setting); 3] = [
        // A user's own text that looks like a setting is not one.
        ("a.jsonl", br#"{"`model`": "a"}"#, Setting::Columns),
        ("a.txt", b"caf\xe9 au lait", Setting::Encoding),
        ("a.csv", &late_byte, Setting::Encoding),
    ];
    for (name, content, setting) in cases {
        let path = scratch.write(name, content);
        let error = model.perplexity(&path, &PerplexityConfig::new(), &());
        let error = error.unwrap_err();
        assert_eq!(error.settings(), [setting], "{error}");
        assert_eq!(error.diagnostic().to_string(), error.to_string());
    }
}

#[test]
fn a_watcher_gets_the_settings_of_a_note() {
    struct Advised(RefCell<Vec<Setting>>);
    impl Watcher for Advised {
        fn advise(&self, message: &Diagnostic) {
            self.0.borrow_mut().extend(message.settings());
        }
    }
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let prompt = vec![5; model.decoder().config().max_length + 1];
    let config = GenerateConfig::new().with_max_tokens(1);
    let watcher = Advised(RefCell::default());
    model
        .generate(&[prompt], &config, &mut |_, _| {}, &watcher)
        .unwrap();
    let expected = [Setting::RopeScaling, Setting::CompareScalings];
    assert_eq!(watcher.0.take(), expected);
}

#[test]
fn sampling_options_go_over_the_models_own_settings() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    let own = r#"{"repetition_penalty": 1.2, "stop_strings": ["own"], "max_new_tokens": 9}"#;
    scratch.write("chat/generation_config.json", own);
    let model = load(&LoadOptions::new(folder));
    let mut options = SamplingOptions::default();
    options.seed = Some(0);
    let unchanged = model.generate_config(&options, false);
    assert_eq!(unchanged, model.generation_defaults());
    assert_eq!((unchanged.temperature, unchanged.max_tokens), (0.0, 9));

    options.top_k = Some(5);
    options.stop = vec!["mine".to_owned()];
    let sampled = model.generate_config(&options, false);
    assert_eq!((sampled.temperature, sampled.top_k), (1.0, 5));
    assert_eq!(sampled.repeat_penalty, 1.2);
    assert_eq!(sampled.stop, ["own", "mine"]);

    options.temperature = Some(0.0);
    let with_schema = model.generate_config(&options, true);
    assert_eq!(with_schema.temperature, 0.0);
    assert_eq!(with_schema.stop, ["mine"]);
}

fn library_files(folder: &Path, found: &mut Vec<PathBuf>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() && !path.ends_with("bin") {
            library_files(&path, found);
        } else if path.extension().is_some_and(|ending| ending == "rs") {
            found.push(path);
        }
    }
}

#[test]
fn the_library_spells_no_flag_and_writes_no_setting_as_text() {
    // These belong to cargo, Slurm and llama.cpp.
    let foreign = ["release", "features", "mpi=", "merge"];
    let mut files = Vec::new();
    library_files(
        &Path::new(env!("CARGO_MANIFEST_DIR")).join("src"),
        &mut files,
    );
    assert!(files.len() > 100);
    for path in files {
        let source = fs::read_to_string(&path).unwrap();
        let mut code = source
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .to_owned();
        // A comparison of scalings records each row's flags, in a JSON field of that name.
        if let Some(start) = code.find("impl fmt::Display for RopeOverride") {
            let len = code[start..].find("\n}\n").unwrap();
            code.replace_range(start..start + len, "");
        }
        for line in code.lines().filter(|line| !line.trim().starts_with("//")) {
            let is_ours = |rest: &str| {
                rest.starts_with(char::is_alphabetic)
                    && !foreign.iter().any(|flag| rest.starts_with(flag))
            };
            let has_flag = line.split("--").skip(1).any(is_ours) || line.contains("`rotary ");
            // An error that only a Rust caller can meet names this method too.
            let mut names = Setting::ALL
                .iter()
                .filter(|own| **own != Setting::MergeLora);
            let has_name = names.any(|own| line.contains(&own.quoted()));
            assert!(
                !has_flag && !has_name,
                "{} should name a `Setting` here: {line}",
                path.display()
            );
        }
    }
}
