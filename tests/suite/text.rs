//! Tokenizers, templates and streaming, against transformers.

use proptest::prelude::*;
use rotary_lm::{ChatTemplate, Message, Role, Source, TextStream, Tokenizer};
use serde_json::{Value, json};

use crate::support::*;

fn tokenizer(name: &str) -> Tokenizer {
    Tokenizer::open(&Source::new(fixture("tokenizers").join(name)), &()).unwrap()
}

fn streamed(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<String> {
    let mut stream = TextStream::new(tokenizer);
    let mut pieces: Vec<String> = ids.iter().map(|&id| stream.push(id).unwrap()).collect();
    pieces.push(stream.finish().unwrap());
    pieces
}

fn messages(value: &Value) -> Vec<Message> {
    let message = |turn: Value| {
        let role = [Role::System, Role::User, Role::Assistant]
            .into_iter()
            .find(|role| json!(role) == turn["role"]);
        Message::new(role.unwrap(), text(&turn["content"]))
    };
    list(value).into_iter().map(message).collect()
}

#[test]
fn texts_encode_decode_and_stream_as_in_transformers() {
    for case in cases("encodings.jsonl") {
        let tokenizer = tokenizer(text(&case["tokenizer"]));
        let ids = list::<u32>(&case["ids"]);
        assert_eq!(tokenizer.encode(text(&case["text"])).unwrap(), ids);
        assert_eq!(tokenizer.decode(&ids).unwrap(), case["decoded"]);
        assert_eq!(streamed(&tokenizer, &ids).concat(), case["decoded"]);
        // A limit may fall inside a character.
        for end in 0..ids.len() {
            assert_eq!(
                streamed(&tokenizer, &ids[..end]).concat(),
                tokenizer.decode(&ids[..end]).unwrap()
            );
        }
    }
}

#[test]
fn stored_truncation_and_padding_are_cleared() {
    let scratch = Scratch::new();
    let folder = scratch.model("chat");
    let changes = json!({
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 50}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<pad>"},
    });
    edit_json(&folder.join("tokenizer.json"), &changes);
    let case = &cases("encodings.jsonl")[0];
    let found = Tokenizer::open(&Source::new(folder), &())
        .unwrap()
        .encode(text(&case["text"]))
        .unwrap();
    assert_eq!(found, list::<u32>(&case["ids"]));
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_ids_stream_to_their_one_shot_text(ids in proptest::collection::vec(0..300_u32, 0..24), fallback in any::<bool>()) {
        let tokenizer = tokenizer(if fallback { "byte-fallback" } else { "byte-level" });
        prop_assert_eq!(streamed(&tokenizer, &ids).concat(), tokenizer.decode(&ids).unwrap());
    }

    #[test]
    fn the_byte_tokenizer_is_utf8(text in "\\PC{0,12}") {
        let tokenizer = Tokenizer::bytes().unwrap();
        let ids = tokenizer.encode(&text).unwrap();
        prop_assert_eq!(&ids, &Vec::from_iter(text.bytes().map(u32::from)));
        prop_assert_eq!(tokenizer.decode(&ids).unwrap(), text);
    }
}

#[test]
fn templates_render_the_bytes_of_transformers() {
    for case in cases("templates.jsonl") {
        let tokenizer =
            tokenizer("byte-level").with_template(ChatTemplate::new(text(&case["template"])));
        assert_eq!(
            tokenizer
                .render_chat(&messages(&case["messages"]), true)
                .unwrap(),
            case["text"]
        );
    }
}

#[test]
fn a_template_may_be_a_string_or_a_named_list_in_the_settings() {
    let scratch = Scratch::new();
    let folder = scratch.base_model();
    let source = "{{ bos_token }}{{ messages[0].content }}";
    for value in [
        json!(source),
        json!([{"name": "tools", "template": "x"}, {"name": "default", "template": source}]),
    ] {
        edit_json(
            &folder.join("tokenizer_config.json"),
            &json!({ "chat_template": value }),
        );
        let tokenizer = Tokenizer::open(&Source::new(&folder), &()).unwrap();
        // The template writes a start token and the tokenizer would add one, but there is only one.
        assert_eq!(
            tokenizer
                .encode_chat(&[Message::new(Role::User, "x")])
                .unwrap(),
            tokenizer.encode("x").unwrap()
        );
    }
}

#[test]
fn templates_that_fail_or_never_end_are_errors() {
    for (source, cause) in [
        (
            "{{ raise_exception('no system turns') }}",
            "no system turns",
        ),
        ("{% for m in messages %}", "faulty"),
        (
            "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
            "does not finish",
        ),
        (
            "{% for a in range(9999) %}{{ 'x' * 99999 }}{% endfor %}",
            "does not finish",
        ),
        (
            "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
            "recursion",
        ),
    ] {
        let tokenizer = tokenizer("byte-level").with_template(ChatTemplate::new(source));
        assert_refused(
            tokenizer.render_chat(&[Message::new(Role::User, "x")], true),
            &[cause],
        );
    }
}

#[test]
fn learnt_bpe_shortens_its_data_and_loses_nothing() {
    let tokenizer = Tokenizer::train_bpe(&[prose(300)], 280).unwrap();
    assert_eq!(tokenizer.vocab_size(), 280);
    assert!(tokenizer.encode(&prose(50)).unwrap().len() < prose(50).len() / 2);
    assert_eq!(
        tokenizer
            .decode(&tokenizer.encode(" unseen 🦀").unwrap())
            .unwrap(),
        " unseen 🦀"
    );
}
