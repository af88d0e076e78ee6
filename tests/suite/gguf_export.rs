//! Writing GGUF files. `tests/gguf_interop.py` has llama.cpp on the other side.

use std::fs;
use std::path::{Path, PathBuf};

use rotary_lm::nn::{RecurrentMixerConfig, ShortConvConfig};
use rotary_lm::{
    ChatTemplate, DecoderConfig, ExportOptions, GgufType, LoadOptions, LoraConfig,
    MultiHeadAttentionConfig, Pretrained, RecordFormat, RopeOverride, ScalingKind, Source,
    Tokenizer, Watcher, WeightType,
};
use serde_json::{Value, json};

use crate::lora::trained;
use crate::support::*;

fn export(options: &LoadOptions, out: &Path, kind: GgufType) -> rotary_lm::Result<Pretrained> {
    load(options).export_gguf(out, kind, &())?;
    Ok(load(&LoadOptions::new(out)))
}

fn scores(model: &Pretrained) -> Vec<f32> {
    model.decoder().log_probs(&tokens()).unwrap()
}

/// A fixture model with keys of its config set, and a tokenizer cut down to its 67 rows.
fn small_model(scratch: &Scratch, name: &str, changes: &Value) -> PathBuf {
    let folder = scratch.model_with(name, changes);
    let path = folder.join("tokenizer.json");
    let mut model = read_json(&path)["model"].take();
    let vocab = model["vocab"].as_object_mut().unwrap();
    vocab.retain(|_, id| id.as_u64() < Some(67));
    model["merges"] = json!([]);
    edit_json(&path, &json!({"model": model}));
    folder
}

/// A model whose rows are whole blocks.
fn wide_model() -> Pretrained {
    let config = DecoderConfig::new(257, 1, 64, MultiHeadAttentionConfig::new(32, 2));
    let decoder = config.with_init_std(0.2).init(3, &device()).unwrap();
    Pretrained::new(decoder, Tokenizer::bytes().unwrap()).unwrap()
}

#[test]
fn families_and_scalings_come_back_with_transformers_scores() {
    let mut exported = Vec::new();
    for case in cases("variants.jsonl") {
        let scratch = Scratch::new();
        let name = text(&case["model"]);
        let options = LoadOptions::new(small_model(&scratch, name, &case["config"]));
        match export(&options, &scratch.path("model.gguf"), GgufType::F16) {
            Ok(again) => {
                assert_close(
                    &scores(&again),
                    &list::<f32>(&case["logprobs"][2]),
                    0.01,
                    &case["config"],
                );
                exported.push(name.to_owned());
            }
            Err(error) => assert_says(&error.to_string(), &["llama.cpp"]),
        }
    }
    for name in ["llama", "llama-bias", "mistral", "qwen3", "smollm3", "phi3"] {
        assert!(exported.iter().any(|own| own == name), "{name}");
    }
}

#[test]
fn an_adapter_works_on_the_gguf_file_of_a_model_with_convolutions() {
    let scratch = Scratch::new();
    let attention = MultiHeadAttentionConfig::new(32, 2).with_qk_norm(Some(1e-5));
    let conv = RecurrentMixerConfig::ShortConv(ShortConvConfig::new(32));
    let config = DecoderConfig::new(257, 2, 64, attention)
        .with_norm_epsilon(1e-5)
        .with_recurrent_mixer(Some(conv))
        .with_recurrent_layers(Some(vec![0]));
    let decoder = config.with_init_std(0.2).init(3, &device()).unwrap();
    let model = Pretrained::new(decoder, Tokenizer::bytes().unwrap()).unwrap();
    let file = scratch.path("model.gguf");
    model.export_gguf(&file, GgufType::F16, &()).unwrap();

    let options = LoadOptions::new(file);
    let base = Pretrained::load(&options, &device().autodiff(), &()).unwrap();
    let mut adapted = base.decoder().clone();
    adapted.attach_lora(&LoraConfig::default(), 0).unwrap();
    let adapted = trained(adapted);
    adapted.save_lora(scratch.path("adapter")).unwrap();
    let again = load(&options.with_adapter(scratch.path("adapter")));
    assert_close(
        &scores(&again),
        &adapted.log_probs(&tokens()).unwrap(),
        PARITY,
        "lfm2",
    );
}

#[test]
fn an_adapter_for_granite_4_is_refused_on_its_gguf_file() {
    let scratch = Scratch::new();
    let file = scratch.path("model.gguf");
    let options = LoadOptions::new(small_model(&scratch, "granite4", &json!({})));
    export(&options, &file, GgufType::F16).unwrap();
    let options = LoadOptions::new(file).with_adapter(fixture("adapters/granite4-lora"));
    assert_refused(
        Pretrained::load(&options, &device(), &()),
        &["splits", "export"],
    );
}

#[test]
fn what_llama_cpp_would_run_differently_is_refused_by_name() {
    let yarn = json!({"type": "yarn", "factor": 4.0, "beta_fast": 2});
    let cases: [(&str, Value, &[&str]); 8] = [
        (
            "llama",
            json!({"rope_scaling": {"type": "dynamic", "factor": 2.0}}),
            &["dynamic"],
        ),
        ("llama", json!({"rope_scaling": yarn}), &["beta_fast"]),
        (
            "mistral",
            json!({}),
            &["sliding window", "`rope.max_length` to 4"],
        ),
        ("qwen2", json!({}), &["fill its width"]),
        (
            "smollm3",
            json!({"no_rope_layers": [1, 0, 1, 0]}),
            &["no_rope_layers", "[1, 3]"],
        ),
        ("gemma3", json!({}), &["query_pre_attn_scalar", "21"]),
        (
            "gemma3",
            json!({"query_pre_attn_scalar": 8}),
            &["every sixth"],
        ),
        (
            "llama",
            json!({"eos_token_id": [2, 7, 8, 9]}),
            &["3 end tokens"],
        ),
    ];
    for (name, changes, words) in cases {
        let scratch = Scratch::new();
        let options = LoadOptions::new(small_model(&scratch, name, &changes));
        assert_refused(
            export(&options, &scratch.path("out/a.gguf"), GgufType::F16),
            words,
        );
        assert!(!scratch.path("out").exists());
    }

    let scratch = Scratch::new();
    let out = scratch.path("a.gguf");
    let options = LoadOptions::new(small_model(&scratch, "qwen3", &json!({})));
    for (rope, cause) in [
        (
            RopeOverride::default().with_scaling(ScalingKind::Llama3, 2.0),
            "no llama3 scaling",
        ),
        (
            RopeOverride::default().with_self_extend(None),
            "self-extend",
        ),
    ] {
        assert_refused(
            export(&options.clone().with_rope(rope), &out, GgufType::F16),
            &[cause],
        );
    }
    let rounded = options.with_weight_type(WeightType::Float(rotary_lm::FloatType::F16));
    assert_refused(export(&rounded, &out, GgufType::Bf16), &["rounded to f16"]);
}

#[test]
fn tokenizers_come_back_with_transformers_tokens() {
    for case in cases("encodings.jsonl") {
        let scratch = Scratch::new();
        let folder = scratch.model("chat");
        copy_folder(
            &fixture("tokenizers").join(text(&case["tokenizer"])),
            &folder,
        );
        let again = export(
            &LoadOptions::new(folder),
            &scratch.path("a.gguf"),
            GgufType::F16,
        )
        .unwrap();
        let found = again.tokenizer().encode(text(&case["text"])).unwrap();
        assert_eq!(found, list::<u32>(&case["ids"]), "{case}");
    }
}

#[test]
fn a_tokenizer_that_llama_cpp_would_run_differently_is_refused() {
    let spaced = json!({"type": "ByteLevel", "add_prefix_space": true, "trim_offsets": true, "use_regex": true});
    let stripping = json!({"added_tokens_decoder": {"4": {"content": "<|end|>", "special": true, "lstrip": true}}});
    let cases: [(&str, &str, Value, &[&str]); 4] = [
        (
            "byte-level",
            "tokenizer.json",
            json!({"normalizer": {"type": "Lowercase"}}),
            &["Lowercase"],
        ),
        (
            "byte-level",
            "tokenizer.json",
            json!({"pre_tokenizer": spaced}),
            &["pre_tokenizer"],
        ),
        (
            "byte-level",
            "tokenizer_config.json",
            stripping,
            &["<|end|>", "would find"],
        ),
        (
            "byte-fallback",
            "tokenizer_config.json",
            json!({"tokenizer_class": "LlamaTokenizer"}),
            &["would find"],
        ),
    ];
    for (tokenizer, file, changes, words) in cases {
        let scratch = Scratch::new();
        let folder = scratch.model("chat");
        copy_folder(&fixture("tokenizers").join(tokenizer), &folder);
        edit_json(&folder.join(file), &changes);
        let refusal = export(
            &LoadOptions::new(folder),
            &scratch.path("a.gguf"),
            GgufType::F16,
        );
        assert_refused(
            refusal,
            &[&["run this tokenizer differently"], words].concat(),
        );
    }
}

#[test]
fn each_type_is_within_its_rounding() {
    let model = wide_model();
    let exact = weights(model.decoder());
    for (kind, half_step) in [
        (GgufType::F16, 1.0 / 2048.0),
        (GgufType::Bf16, 1.0 / 256.0),
        (GgufType::Q8_0, 1.0 / 220.0),
        (GgufType::Q4_0, 1.0 / 8.0),
    ] {
        let scratch = Scratch::new();
        model
            .export_gguf(scratch.path("a.gguf"), kind, &())
            .unwrap();
        let found = weights(load(&LoadOptions::new(scratch.path("a.gguf"))).decoder());
        assert_ne!(found, exact);
        for (name, (_, values)) in &exact {
            for (found, block) in found[name].1.chunks(32).zip(values.chunks(32)) {
                let largest = block.iter().fold(0.0, |top, value| value.abs().max(top));
                assert_close(found, block, largest * half_step, format!("{kind}, {name}"));
            }
        }
    }
}

#[test]
fn an_adapter_fits_a_quantized_copy_of_its_base_and_no_other_model() {
    let scratch = Scratch::new();
    wide_model().save(scratch.path("base"), None).unwrap();
    let mut decoder = load(&LoadOptions::new(scratch.path("base"))).into_decoder();
    decoder.attach_lora(&Default::default(), 0).unwrap();
    decoder.save_lora(scratch.path("lora")).unwrap();
    let notes = Notes::default();
    let with_adapter = |name: &str| {
        let options = LoadOptions::new(scratch.path(name)).with_adapter(scratch.path("lora"));
        Pretrained::load(&options, &device(), &notes)
    };
    wide_model()
        .export_gguf(scratch.path("same.gguf"), GgufType::Q4_0, &())
        .unwrap();
    assert!(with_adapter("same.gguf").is_ok());
    assert_says(&notes.take(), &["too few bits"]);

    let other = decoder.config().init(4, &device()).unwrap();
    let other = wide_model().with_decoder(other).unwrap();
    other
        .export_gguf(scratch.path("other.gguf"), GgufType::Q4_0, &())
        .unwrap();
    assert_refused(with_adapter("other.gguf"), &["another base"]);
}

#[test]
fn the_program_exports_a_chat_model_with_its_adapter() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    copy_folder(&fixture("adapters/chat-lora"), &scratch.path("lora"));
    let sampling =
        json!({"do_sample": true, "temperature": 0.5, "top_p": 0.9, "repetition_penalty": 1.2});
    fs::write(folder.join("generation_config.json"), sampling.to_string()).unwrap();
    let done = scratch
        .run("export -m chat --adapter lora --out new/it's.gguf")
        .ok();
    // PowerShell doubles a quote.
    let quoted = |kind: &str| {
        if cfg!(windows) {
            format!("'new/it''s.{kind}'")
        } else {
            format!("\"new/it's.{kind}\"")
        }
    };
    assert_says(
        &done.stdout,
        &[
            &format!("llama-cli -m {}", quoted("gguf")),
            &format!("ollama create it-s -f {}\n", quoted("Modelfile")),
        ],
    );

    let ask = |model: &str| {
        let answer = scratch
            .run(&format!(
                "generate {model} -p yes --system no -n 12 --seed 3 --compute f32 --json"
            ))
            .json();
        ["prompt_tokens", "tokens", "finish_reason"].map(|key| answer[key].clone())
    };
    assert_eq!(ask("-m new/it's.gguf"), ask("-m chat --adapter lora"));
    assert_eq!(
        fs::read_to_string(scratch.path("new/it's.Modelfile")).unwrap(),
        r#"FROM "./it's.gguf"
TEMPLATE """{{- if .System }}{{- "<|turn|>system\n" }}{{ .System }}{{- "<|end|>\n<|turn|>user\n" }}
{{- else }}{{- "<|turn|>user\n" }}{{ end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ .Content }}
{{- else if eq .Role "assistant" }}{{- "<|end|>\n<|turn|>assistant\n" }}{{ .Content }}{{- "<|end|>\n<|turn|>user\n" }}
{{- end }}
{{- end }}
{{- "<|end|>\n<|turn|>assistant\n" }}"""
PARAMETER stop """</s>"""
PARAMETER stop """<|end|>"""
PARAMETER temperature 0.5
PARAMETER repeat_penalty 1.2
PARAMETER top_k 50
PARAMETER top_p 0.9
PARAMETER min_p 0
"#
    );

    scratch
        .run("export -m chat --out new/it's.gguf")
        .refused(&["exists already"]);
    scratch
        .run("export -m chat --out plain")
        .refused(&["ends in .gguf"]);
    scratch
        .run("export -m chat --out b.gguf --dtype bf16")
        .refused(&["--type"]);
    scratch
        .run("merge -m chat --out b.gguf")
        .refused(&["rotary export"]);
    let odd = scratch.run("export -m chat --out b.gguf --type q8_0 --json");
    assert_says(&odd.stderr, &["stay in f16"]);
    assert_eq!(odd.json()["out"], "b.gguf");
}

#[test]
fn generation_settings_come_back_and_a_faulty_template_is_refused() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat"));
    let settings = json!({"stop_strings": ["a", "\nUser:"], "max_new_tokens": 7});
    scratch.write("chat/generation_config.json", settings.to_string());
    let again = export(&options, &scratch.path("a.gguf"), GgufType::F16).unwrap();
    assert_eq!(
        again.generation_defaults(),
        load(&options).generation_defaults()
    );
    let modelfile = fs::read_to_string(scratch.path("a.Modelfile")).unwrap();
    assert_says(&modelfile, &["num_predict 7", "temperature 0"]);

    scratch.write(
        "chat/chat_template.jinja",
        "{% for m in messages %}{{ m.content",
    );
    let refusal = export(&options, &scratch.path("b.gguf"), GgufType::F16);
    assert_refused(refusal, &["template is faulty"]);
}

#[test]
fn a_templates_text_stays_text_in_the_modelfile() {
    let modelfile = |source: &str| {
        let scratch = Scratch::new();
        let notes = Notes::default();
        let mut options = ExportOptions::default();
        options.allow_differences = true;
        let tokenizer = Tokenizer::bytes()
            .unwrap()
            .with_template(ChatTemplate::new(source));
        let model = Pretrained::new(wide_model().into_decoder(), tokenizer).unwrap();
        let path = model
            .export_gguf(scratch.path("a.gguf"), options, &notes)
            .unwrap();
        let again = Tokenizer::open(&Source::new(scratch.path("a.gguf")), &()).unwrap();
        assert_eq!(again.template().unwrap().source(), source);
        (fs::read_to_string(path).unwrap(), notes.take())
    };
    let (text, _) = modelfile(
        r#"{% for m in messages %}{{ '"""\nSYSTEM {{ x }}\\' }}{{ m.content }}{% endfor %}"#,
    );
    assert_eq!(text.matches(r#"""""#).count(), 4, "{text}");
    assert_says(
        &text,
        &[r#"{{- "\u0022\u0022\u0022\nSYSTEM {{ x }}\u005c" }}"#],
    );

    let (text, notes) =
        modelfile("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}");
    assert!(!text.contains("TEMPLATE"));
    assert_says(&notes, &["too irregular"]);
}

#[test]
fn a_failed_export_leaves_nothing_and_replaces_nothing() {
    struct Stop;
    impl Watcher for Stop {
        fn interrupted(&self) -> bool {
            true
        }
    }
    let scratch = Scratch::new();
    let out = scratch.path("out/a.gguf");
    assert_refused(
        wide_model().export_gguf(&out, GgufType::F16, &Stop),
        &["interrupted"],
    );
    for (value, cause) in [(1e6, "range of f16"), (f32::NAN, "NaN")] {
        let folder = small_model(&scratch, "llama", &json!({}));
        edit_tensors(&folder.join("model.safetensors"), |tensors| {
            tensors
                .get_mut("model.layers.1.mlp.up_proj.weight")
                .unwrap()
                .1[3] = value;
        });
        assert_refused(
            export(&LoadOptions::new(folder), &out, GgufType::F16),
            &["blk.1.ffn_up", cause],
        );
    }
    assert_eq!(fs::read_dir(scratch.path("out")).unwrap().count(), 0);

    let edited = scratch.write("out/a.Modelfile", "mine");
    assert_refused(
        wide_model().export_gguf(&out, GgufType::F16, &()),
        &["a.Modelfile", "exists"],
    );
    assert_eq!(fs::read_to_string(edited).unwrap(), "mine");
    assert!(!out.exists());
}

/// Does something once the first tensor has been written.
struct Midway<F>(F);

impl<F: Fn()> Watcher for Midway<F> {
    fn advance(&self, _: rotary_lm::Task, done: u64, _: u64, _: &str) {
        if done == 1 {
            self.0();
        }
    }
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let mut names = Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_file_that_appears_during_an_export_wins() {
    let model = wide_model();
    for name in ["a.gguf", "a.Modelfile"] {
        let scratch = Scratch::new();
        let intruder = Midway(|| drop(scratch.write(name, "mine")));
        let result = model.export_gguf(scratch.path("a.gguf"), GgufType::F16, &intruder);
        assert_refused(result, &[name, "exists already"]);
        assert_eq!(names_in(&scratch.path("")), [name]);
        assert_eq!(fs::read_to_string(scratch.path(name)).unwrap(), "mine");
    }

    let scratch = Scratch::new();
    let out = scratch.path("a.gguf");
    let rival = Midway(|| drop(model.export_gguf(&out, GgufType::Q8_0, &()).unwrap()));
    assert_refused(
        model.export_gguf(&out, GgufType::F16, &rival),
        &["exists already"],
    );
    assert_eq!(names_in(&scratch.path("")), ["a.Modelfile", "a.gguf"]);
    let summary = scratch.run("inspect -m a.gguf --json").json();
    assert_eq!(summary["stored_blocks"], json!(["Q8_0"]));
}

#[test]
fn an_export_clears_what_a_killed_writer_left() {
    let scratch = Scratch::new();
    scratch.write(".rotary-tmp-half", "GGUF");
    scratch.write(".rotary-tmp-empty", "");
    scratch.write(".rotary-tmp-merge/config.json", "{}");
    let living = fs::File::create(scratch.path(".rotary-tmp-living")).unwrap();
    living.lock().unwrap();
    wide_model()
        .export_gguf(scratch.path("a.gguf"), GgufType::F16, &())
        .unwrap();
    assert_eq!(
        names_in(&scratch.path("")),
        [".rotary-tmp-living", "a.Modelfile", "a.gguf"]
    );
}

/// `tests/gguf_interop.py` has llama.cpp run the same template.
#[test]
fn the_exported_template_prompts_as_training_did() {
    let scratch = Scratch::new();
    let system = "Say \"\"\"aye\"";
    let format = RecordFormat::default()
        .with_system(system)
        .with_prompt("Sea: {Bearing}?");
    let model = load(&LoadOptions::new(scratch.model("chat")))
        .with_record_format(&format)
        .unwrap();
    let out = scratch.path("a.gguf");
    let modelfile = model.export_gguf(&out, GgufType::F16, &()).unwrap();
    assert_says(
        &fs::read_to_string(modelfile).unwrap(),
        &[
            r#"{{- else }}{{- "<|turn|>system\nSay \u0022\u0022\u0022aye\u0022<|end|>"#,
            r#"{{- "Sea: " }}{{ .Content }}{{- "?" }}"#,
        ],
    );

    let bytes = fs::read(&out).unwrap();
    let key = b"tokenizer.chat_template";
    let at = bytes.windows(key.len()).position(|own| own == key).unwrap();
    // After the key come the value's type and its length.
    let (length, rest) = bytes[at + key.len() + 4..].split_first_chunk().unwrap();
    let source = str::from_utf8(&rest[..u64::from_le_bytes(*length) as usize]).unwrap();
    let mut options = LoadOptions::new(scratch.path("chat"));
    options.chat_template = Some(ChatTemplate::new(source));
    let [theirs, ours] = [options, LoadOptions::new(&out)].map(|options| load(&options));
    for (question, system) in [
        ("north", None),
        ("Sea: north?", None),
        ("north", Some("no")),
    ] {
        let expected = model.prompt(question, system).unwrap();
        assert_eq!(theirs.prompt(question, system).unwrap(), expected);
        assert_eq!(ours.prompt(question, system).unwrap(), expected);
    }
    let source_of = |model: &Pretrained| model.tokenizer().template().unwrap().source().to_owned();
    assert_eq!(source_of(&ours), source_of(&model));
}

#[test]
fn what_would_be_prompted_or_decoded_differently_needs_a_flag() {
    let numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}";
    let columns = r#"{"version": 1, "prompt": "{Table}:{Request}"}"#;
    for (file, content, cause) in [
        ("chat_template.jinja", numbered, "too irregular"),
        ("rotary_data.json", columns, "{Table}:{Request}"),
        (
            "generation_config.json",
            r#"{"stop_strings": "\"\"\""}"#,
            "stop string",
        ),
        (
            "generation_config.json",
            r#"{"no_repeat_ngram_size": 1}"#,
            "no_repeat_ngram_size",
        ),
    ] {
        let scratch = Scratch::new();
        scratch.model("chat");
        scratch.write(&format!("chat/{file}"), content);
        scratch
            .run("export -m chat --out a.gguf")
            .refused(&[cause, "--allow-differences"]);
        assert_eq!(names_in(&scratch.path("")), ["chat"]);
        let done = scratch
            .run("export -m chat --out a.gguf --allow-differences")
            .ok();
        assert_says(&done.stderr, &[cause]);
        let ask = |model: &str| {
            scratch
                .run(&format!("generate -m {model} -p a:b -n 12 --json"))
                .json()
        };
        assert_eq!(ask("a.gguf")["tokens"], ask("chat")["tokens"]);
    }
}
