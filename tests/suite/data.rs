//! Data files: every spelling gives the clean file's tokens and targets, and every fault is named.

use std::path::Path;

use rotary_lm::eval::PerplexityConfig;
use rotary_lm::{ChatTemplate, LoadOptions, Pretrained, Start, TrainJob};
use serde_json::json;

use crate::support::*;

fn scores(model: &Pretrained, data: &Path) -> rotary_lm::Result<Vec<f32>> {
    Ok(model
        .perplexity(data, &PerplexityConfig::new().with_per_token(true), &())?
        .logprobs
        .unwrap())
}

/// The first example with its targets marked, and the notes.
pub fn dry_run(options: LoadOptions, data: &Path, seq_len: usize) -> (String, String) {
    let mut job = TrainJob::new(Start::Lora(options), data, data.with_file_name("out"));
    let notes = Notes::default();
    job.config.training.seq_len = Some(seq_len);
    let example = job.dry_run(&device(), &notes).unwrap().example;
    assert!(!job.out.exists());
    (example, notes.take())
}

#[test]
fn every_spelling_of_a_record_scores_the_same() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let ask = "say\n\né, no;";
    let say = " yes \"x\"";
    let pair = json!({"prompt": ask, "completion": say});
    let expected = scores(
        &model,
        &scratch.write("clean.jsonl", format!("{pair}\n{pair}\n")),
    )
    .unwrap();
    let parts = json!([{"type": "text", "text": "say\n"}, {"type": "text", "text": "é, no;"}]);
    let records = [
        json!({"Completion": say, "PROMPT": ask, "id": 7}),
        json!({"instruction": "say", "input": "é, no;", "output": say}),
        json!({"messages": [{"role": "user", "content": parts}, {"role": "Assistant", "content": say}]}),
        json!({"conversations": [{"from": "human", "value": ask}, {"from": "gpt", "value": say}]}),
    ];
    let mut files =
        Vec::from_iter(records.map(|record| ("a.jsonl", format!("{record}\n\n \n{record}"))));
    files.extend([
        ("a.jsonl", format!("{:#}", json!([pair, pair]))),
        ("a.json", format!("{pair}\n{pair}")),
    ]);
    for (name, top, comma) in [
        ("a.csv", "", ","),
        ("a.csv", "My data\n\n", ";"),
        ("a.tsv", "", "\t"),
    ] {
        let row = format!("1{comma}\"{ask}\"{comma}\" yes \"\"x\"\"\"");
        files.push((
            name,
            format!("{top}id{comma}Prompt{comma}completion\n{row}\n\n{row}"),
        ));
    }
    for (name, content) in files {
        let windows = format!("\u{FEFF}{}", content.replace('\n', "\r\n"));
        let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [content.clone().into_bytes(), windows.into_bytes(), utf16] {
            assert_eq!(
                scores(&model, &scratch.write(name, bytes)).unwrap(),
                expected,
                "{content}"
            );
        }
    }
}

#[test]
fn spaces_after_a_csv_delimiter_are_text_unless_the_header_has_them_too() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.base_model());
    let read = |content: &str| dry_run(options.clone(), &scratch.write("a.csv", content), 60);
    assert_eq!(read("prompt, completion\nsay, yes").0, "<s>say«yes</s>»");
    assert_eq!(read("prompt,completion\nsay, yes").0, "<s>say« yes</s>»");
    assert_says(
        &read("prompt,completion\nsay,\nsay,yes").1,
        &["1 with an empty prompt or answer"],
    );
}

#[test]
fn broken_data_names_its_file_line_and_cause() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let nested = format!("{{\"text\": {}{}}}", "[".repeat(9999), "]".repeat(9999));
    let talkative = json!({"prompt": "a", "completion": "ab ".repeat(1_400_000)}).to_string();
    let cases: [(&str, &[u8], &[&str]); 14] = [
        (
            "a.jsonl",
            talkative.as_bytes(),
            &["line 1", "over the limit of 4.0 MiB"],
        ),
        (
            "a.jsonl",
            b"{\"text\": \"ab\"}\n\n{\"text\": oops}",
            &["line 3", "not valid JSON"],
        ),
        (
            "a.jsonl",
            b"{\"title\": \"a\"}",
            &["line 1", "title", "prompt + completion"],
        ),
        (
            "a.jsonl",
            br#"{"messages": [{"role": "wizard", "content": "a"}]}"#,
            &["wizard", "rename it"],
        ),
        (
            "a.jsonl",
            br#"{"messages": [{"role": "user", "content": [{"type": "image"}]}]}"#,
            &["not text"],
        ),
        ("a.json", br#"[{"text": "ab"},"#, &["cut short"]),
        ("a.json", nested.as_bytes(), &["recursion limit"]),
        (
            "a.csv",
            b"prompt,completion\na,b\nc,d,e\n",
            &["line 3", "3 cells under 2 columns"],
        ),
        (
            "a.csv",
            b"prompt,completion\na,\"b\nc,d\n",
            &["line 2", "never closed"],
        ),
        ("a.csv", b"x,y\n1,2\n", &["no header row"]),
        (
            "a.csv",
            b"prompt, completion\na, \"b\"\n",
            &["line 2", "space stands before"],
        ),
        ("a.txt", b"ok\ncaf\xE9 x", &["line 2", "not UTF-8"]),
        ("a.txt", b"", &["empty"]),
        ("a.parquet", b"PAR1", &["cannot be read as Parquet"]),
    ];
    for (name, content, words) in cases {
        assert_refused(
            scores(&model, &scratch.write(name, content)),
            &[&[name], words].concat(),
        );
    }
}

#[test]
fn text_is_scored_in_windows_that_do_not_overlap() {
    let scratch = Scratch::new();
    let model = load(&LoadOptions::new(scratch.model("chat")));
    let content = format!("  {}\n", prose(150));
    let windows = model.tokenizer().encode(&content).unwrap();
    let expected: Vec<f32> = windows
        .chunks(128)
        .flat_map(|ids| model.decoder().log_probs(ids).unwrap())
        .collect();
    assert_eq!(
        scores(&model, &scratch.write("a.txt", content)).unwrap(),
        expected
    );
}

#[test]
fn a_long_text_read_in_blocks_has_the_tokens_of_the_whole() {
    for name in ["byte-level", "byte-fallback"] {
        let scratch = Scratch::new();
        let folder = scratch.model("chat");
        copy_folder(&fixture("tokenizers").join(name), &folder);
        let content = prose(36_000).replace('\n', "   ");
        let whole = load(&LoadOptions::new(&folder))
            .tokenizer()
            .encode(&content)
            .unwrap()
            .len();
        let (_, notes) = dry_run(
            LoadOptions::new(&folder),
            &scratch.write("a.txt", &content),
            4,
        );
        assert_says(&notes, &[&format!("1 text file: {whole} tokens")]);
        let record = scratch.write("a.jsonl", json!({"text": content}).to_string());
        let with_end = whole + 1;
        assert_says(
            &dry_run(LoadOptions::new(folder), &record, 4).1,
            &[&format!("no target: {with_end} tokens")],
        );
    }
}

#[test]
fn targets_are_every_answer_with_its_end_and_nothing_else() {
    let scratch = Scratch::new();
    let turns = [
        ("user", "say yes"),
        ("assistant", "yes"),
        ("user", "the sea"),
        ("assistant", "no"),
    ];
    let chat =
        json!({"messages": turns.map(|(role, content)| json!({"role": role, "content": content}))});
    let model = scratch.model("chat");
    let data = scratch.write("a.jsonl", chat.to_string());
    let first = "<s><|turn|>user\nsay yes<|end|>\n<|turn|>assistant\n«yes<|end|>»";
    let (example, _) = dry_run(LoadOptions::new(&model), &data, 60);
    assert_eq!(
        example,
        format!("{first}\n<|turn|>user\nthe sea<|end|>\n<|turn|>assistant\n«no<|end|>»")
    );
}

#[test]
fn a_model_without_a_template_takes_pairs_and_is_told_what_to_do_with_chats() {
    let scratch = Scratch::new();
    let mut options = LoadOptions::new(scratch.base_model());
    let pair = scratch.write("a.jsonl", r#"{"prompt": "say ", "completion": " yes "}"#);
    assert_eq!(dry_run(options.clone(), &pair, 60).0, "<s>say « yes </s>»");
    assert_refused(
        scores(&load(&options), &fixture("chats.jsonl")),
        &["no chat template", "`chat_template`"],
    );
    options.chat_template = Some(ChatTemplate::named(Path::new("plain")).unwrap());
    assert_eq!(
        dry_run(options, &pair, 60).0,
        "<s>### User:\nsay \n\n### Assistant:\n« yes </s>»"
    );
}

#[test]
fn folders_and_validation_splits() {
    let scratch = Scratch::new();
    let options = LoadOptions::new(scratch.model("chat"));
    let records =
        |count: usize| String::from_iter((0..count).map(|i| format!("{{\"text\": \"no {i}\"}}\n")));
    assert_says(
        &dry_run(options.clone(), &scratch.write("a.jsonl", records(40)), 16).1,
        &["38 examples", "2 held out"],
    );
    scratch.write("set/train.jsonl", records(5));
    scratch.write("set/valid.jsonl", records(3).replace("no", "yes"));
    scratch.write("set/test.jsonl", records(1));
    assert_says(
        &dry_run(options.clone(), &scratch.path("set"), 16).1,
        &["5 examples", "3 held out", "test.jsonl"],
    );
    scratch.write("books/a.txt", "yes");
    scratch.write("books/more/b.txt", "no");
    let (example, notes) = dry_run(options, &scratch.path("books"), 16);
    assert_eq!(example, "<s>«yes</s>»");
    assert_says(&notes, &["2 text files"]);
}
