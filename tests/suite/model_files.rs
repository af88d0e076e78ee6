//! A model's and an adapter's own files are followed as transformers and PEFT follow them.

mod changes;

use std::fs;

use rotary_lm::{ChatTemplate, LoadOptions, LoraConfig, Pretrained, Source, Tokenizer, WeightType};
use serde_json::json;

use crate::lora::trained;
use crate::own_model::leave_for_transformers;
use crate::support::*;

#[test]
fn the_files_beside_a_tokenizer_give_the_ids_of_transformers_and_are_saved() {
    for case in cases("tokenizer_settings.jsonl") {
        let scratch = Scratch::new();
        let original = fixture("tokenizers").join(text(&case["tokenizer"]));
        scratch.write(
            "a/tokenizer.json",
            fs::read(original.join("tokenizer.json")).unwrap(),
        );
        let files = &case["files"];
        for (name, content) in files.as_object().unwrap() {
            scratch.write(&format!("a/{name}"), content.to_string());
        }
        let open = |name: &str| Tokenizer::open(&Source::new(scratch.path(name)), &()).unwrap();
        let mut tokenizers = vec![open("a")];
        if files["config.json"].is_null() {
            let decoder = checkpoint("chat")
                .load(WeightType::Auto, &device())
                .unwrap();
            let model = Pretrained::new(decoder, open("a")).unwrap();
            model.save(scratch.path("b"), None).unwrap();
            tokenizers.push(open("b"));
        }
        for tokenizer in tokenizers {
            for (index, text) in list::<String>(&case["texts"]).iter().enumerate() {
                let ids = tokenizer.encode(text).unwrap();
                assert_eq!(json!(ids), case["ids"][index], "{files}");
                assert_eq!(
                    tokenizer.decode(&ids).unwrap(),
                    case["decoded"][index],
                    "{files}"
                );
            }
            let tokenizer = tokenizer.with_template(ChatTemplate::new("{{ eos_token }}"));
            assert_eq!(
                tokenizer.render_chat(&[], false).unwrap(),
                case["eos"],
                "{files}"
            );
        }
    }
}

#[test]
fn sampling_defaults_are_those_of_transformers() {
    let scratch = Scratch::new();
    let options =
        LoadOptions::new(scratch.model_with("chat", &json!({"do_sample": true, "top_p": 0.5})));
    let model = load(&options);
    model.save(scratch.path("saved"), None).unwrap();
    for model in [model, load(&LoadOptions::new(scratch.path("saved")))] {
        let defaults = model.generation_defaults();
        assert_eq!(
            (defaults.temperature, defaults.top_k, defaults.top_p),
            (1.0, 50, 0.5)
        );
    }

    let file = json!({
        "do_sample": true, "top_k": -1, "stop_strings": "\n", "num_beams": 1, "min_new_tokens": 0,
        "suppress_tokens": [7], "no_repeat_ngram_size": 3,
    });
    scratch.write("chat/generation_config.json", file.to_string());
    let defaults = load(&options).generation_defaults();
    assert_eq!(
        (defaults.top_k, defaults.top_p, defaults.stop),
        (0, 1.0, vec!["\n".to_owned()])
    );
}

#[test]
fn an_adapters_template_and_its_variables_are_used_and_merged() {
    let scratch = Scratch::new();
    copy_folder(&fixture("adapters/chat-lora"), &scratch.path("adapter"));
    let settings =
        json!({"chat_template": "  {% if true %}{{ mood }}{% endif %}{{ messages[0].content }}"});
    scratch.write("adapter/tokenizer_config.json", settings.to_string());
    let mut options = LoadOptions::new(scratch.model("chat")).with_adapter(scratch.path("adapter"));
    options
        .template_variables
        .insert("mood".into(), json!("\"é\" %} "));
    load(&options).save(scratch.path("merged"), None).unwrap();

    let prompt = |options: &LoadOptions| {
        let model = load(options);
        model
            .tokenizer()
            .decode(&model.prompt("q", None).unwrap())
            .unwrap()
    };
    let mut merged = LoadOptions::new(scratch.path("merged"));
    assert_eq!(prompt(&merged), "\"é\" %} q");
    merged
        .template_variables
        .insert("mood".into(), json!({"a": [null]}));
    assert_eq!(prompt(&merged), "{'a': [None]}q");
    merged.template_variables.insert("mod".into(), json!(1));
    assert_refused(
        Pretrained::load(&merged, &device(), &()),
        &["no variable \"mod\""],
    );
}

#[test]
fn bare_tensor_names_and_a_list_of_templates_with_no_default_load() {
    let scratch = Scratch::new();
    let folder = scratch.model("llama");
    fs::remove_file(folder.join("chat_template.jinja")).unwrap();
    let list = json!({"chat_template": [{"name": "rag", "template": "x"}]});
    edit_json(&folder.join("tokenizer_config.json"), &list);
    edit_tensors(&folder.join("model.safetensors"), |tensors| {
        let all = std::mem::take(tensors).into_iter();
        tensors.extend(all.map(|(name, tensor)| (name.replacen("model.", "", 1), tensor)));
    });
    let model = load(&LoadOptions::new(folder));
    assert_scores(model.decoder(), &expected_log_probs("llama"), "bare names");
    assert_refused(model.prompt("a", None), &["no chat template"]);
}

#[test]
fn a_templates_line_ends_are_those_of_jinja2() {
    let scratch = Scratch::new();
    let folder = scratch.base_model();
    let source = "{% if true %}\r\na\r\n{{ 'b\r\nc\\r' }}\rd\r\n{% endif %}\r\n";
    edit_json(
        &folder.join("tokenizer_config.json"),
        &json!({"chat_template": source}),
    );
    let model = load(&LoadOptions::new(folder));
    assert_eq!(
        model.tokenizer().render_chat(&[], true).unwrap(),
        "a\nb\nc\r\nd\n"
    );
}

#[test]
fn a_template_for_tools_is_read_from_its_file_and_saved() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    scratch.write("chat/chat_template.jinja", "plain");
    scratch.write(
        "chat/additional_chat_templates/tool_use.jinja",
        "{{ tools[0].name }}",
    );
    let model = load(&LoadOptions::new(folder));
    model.save(scratch.path("new"), None).unwrap();
    fs::create_dir(scratch.path("empty")).unwrap();
    model.save(scratch.path("empty"), None).unwrap();
    for name in ["chat", "new", "empty"] {
        let tokenizer =
            rotary_lm::Tokenizer::open(&rotary_lm::Source::new(scratch.path(name)), &()).unwrap();
        let mut conversation = rotary_lm::Conversation::new(Vec::new());
        assert_eq!(
            tokenizer.render_conversation(&conversation, true).unwrap(),
            "plain"
        );
        conversation.tools.push(json!({"name": "pay"}));
        assert_eq!(
            tokenizer.render_conversation(&conversation, true).unwrap(),
            "pay"
        );
    }
}

#[test]
fn an_adapter_with_whole_modules_is_not_swapped_or_saved_again() {
    let scratch = Scratch::new();
    let adapter = fixture("adapters/llama-head");
    let mut base = checkpoint("llama")
        .load(WeightType::Auto, &device())
        .unwrap();
    assert_refused(
        base.load_lora(&Source::new(&adapter), &()),
        &["whole modules"],
    );
    let model = load(&LoadOptions::new(scratch.model("llama")).with_adapter(adapter));
    assert_refused(
        model.decoder().save_lora(scratch.path("out")),
        &["no adapter for"],
    );
}

#[test]
fn trained_token_rows_are_saved_for_peft_swapped_and_merged() {
    for name in ["llama", "qwen3", "gemma3"] {
        let scratch = Scratch::new();
        let base = checkpoint(name)
            .load(WeightType::Auto, &device().autodiff())
            .unwrap();
        let mut model = base.clone();
        assert_refused(
            model.attach_lora(&LoraConfig::default().with_tokens([3, 999]), 0),
            &["999"],
        );
        model
            .attach_lora(&LoraConfig::default().with_tokens([43, 0]), 0)
            .unwrap();
        assert_scores(&model, &expected_log_probs(name), "before training");
        let mut model = trained(model);
        let scores = model.log_probs(&tokens()).unwrap();
        model.save_lora(scratch.path("out")).unwrap();
        leave_for_transformers(&format!("{name}-rows"), &scratch.path("out"), &scores);

        let mut loaded = base.clone();
        loaded
            .load_lora(&Source::new(scratch.path("out")), &())
            .unwrap();
        assert_scores(&loaded, &scores, "loaded");
        let adapter = model.detach_lora().unwrap();
        assert_scores(&model, &expected_log_probs(name), "detached");
        model.swap_lora(&adapter).unwrap();
        model.merge_lora().unwrap();
        assert_scores(&model, &scores, "merged");
        let [before, after] =
            [&base, &model].map(|model| weights(model)["model.embed_tokens.weight"].clone());
        let width = before.0[1];
        let changed =
            |id: &usize| before.1[id * width..][..width] != after.1[id * width..][..width];
        assert_eq!(Vec::from_iter((0..before.0[0]).filter(changed)), [0, 43]);
    }
}
