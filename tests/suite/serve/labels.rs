//! A model that was trained on labels.

use serde_json::json;

use super::*;

const FORMAT: &str = r#"{"version": 2, "choices": ["salt", "the sea"]}"#;

#[test]
fn a_chat_gets_a_label_with_its_confidence() {
    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("chat/rotary_data.json", FORMAT);
    let expected = scratch
        .run("generate -m chat -p no --compute f32 --json")
        .json();
    let served = Served::start_in(scratch, "");

    let body = with(
        say("no"),
        json!({"max_tokens": 1, "temperature": 2, "logprobs": true, "top_logprobs": 2}),
    );
    let choice = &served.answered(&body)["choices"][0];
    assert_eq!(
        [&choice["message"]["content"], &choice["finish_reason"]],
        [&expected["text"], &json!("stop")]
    );
    assert_eq!(
        [&choice["confidence"], &choice["choices"]],
        [&expected["confidence"], &expected["choices"]]
    );
    assert_eq!(
        choice["logprobs"]["content"][0]["top_logprobs"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(served.streamed_message(&body)["content"], expected["text"]);
    assert_eq!(
        served.stream(&body).last().unwrap()["confidence"],
        expected["confidence"]
    );

    let body = with(
        say("no"),
        json!({"max_tokens": 1, "response_format": {"type": "json_object"}}),
    );
    assert!(
        served.answered(&body)["choices"][0]
            .get("confidence")
            .is_none()
    );
}

#[test]
fn a_model_with_no_template_gets_its_labels_in_completions() {
    let scratch = Scratch::new();
    scratch.base_model();
    scratch.write("chat/rotary_data.json", FORMAT);
    let expected = scratch
        .run("generate -m chat -p no --compute f32 --json")
        .json();
    let (_, reply) = Served::start_in(scratch, "").ask(TEXT, &json!({"prompt": "no"}));
    let choice = &reply["choices"][0];
    assert_eq!(
        [&choice["text"], &choice["choices"]],
        [&expected["text"], &expected["choices"]]
    );
}
