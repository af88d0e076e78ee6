//! No part of a record is lost: each key is used, refused or named.

use rotary_lm::{DataOptions, LoadOptions, Message, Record, Role, Start, TrainJob};
use serde_json::{Value, json};

use crate::data::dry_run;
use crate::support::*;

/// The first record under the `plain` template, less its headings, and the notes.
fn shown(name: &str, content: impl AsRef<[u8]>) -> (String, String) {
    let scratch = Scratch::new();
    let mut options = LoadOptions::new(scratch.model("chat"));
    options.chat_template = Some(rotary_lm::ChatTemplate::named("plain".as_ref()).unwrap());
    let (example, notes) = dry_run(options, &scratch.write(name, content), 200);
    let headings = [
        ("<s>", ""),
        ("### ", ""),
        ("User:\n", "U:"),
        ("\n\nAssistant:\n", " A:"),
    ];
    let short = headings
        .iter()
        .fold(example, |text, (from, to)| text.replace(from, to));
    (short, notes)
}

fn read(name: &str, content: impl AsRef<[u8]>) -> rotary_lm::Result<Vec<Record>> {
    Record::read_all(Scratch::new().write(name, content))
}

fn turn(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

#[test]
fn contexts_histories_and_weights_reach_the_example() {
    let wrong = json!({"role": "assistant", "content": "5", "weight": 0});
    let [ask, again, right] = [
        turn("user", "q"),
        turn("user", "again"),
        turn("assistant", "4"),
    ];
    let corrected = "U:q A:5</s>U:again A:«4</s>»";
    for (record, expected) in [
        (
            json!({"question": "q", "context": "c", "answer": "a"}),
            "U:q\n\nc A:«a</s>»",
        ),
        (
            json!({"prompt": "q", "input": "c", "response": "a"}),
            "U:q\n\nc A:«a</s>»",
        ),
        (
            json!({"instruction": "q", "question": "c", "output": "a"}),
            "U:q\n\nc A:«a</s>»",
        ),
        (
            json!({"messages": [ask], "completion": "a"}),
            "U:q A:«a</s>»",
        ),
        (
            json!({"input": "q", "output": "a", "label": true}),
            "U:q A:«a</s>»",
        ),
        (
            json!({"instruction": "again", "output": 4, "history": [["q", "5"]]}),
            corrected,
        ),
        (json!({"messages": [ask, wrong, again, right]}), corrected),
        (
            json!({"prompt": [ask, turn("assistant", "5"), again], "completion": [right]}),
            corrected,
        ),
        (
            json!({"prompt": [ask, turn("assistant", "5"), again], "completion": "4"}),
            corrected,
        ),
        (
            json!({"prompt": "q", "reasoning": "r", "completion": "a"}),
            "U:q A:«<think>\nr\n</think>\n\na</s>»",
        ),
        (
            json!({"prompt": [{"type": "text", "value": "q"}], "completion": ["a"]}),
            "U:q A:«a</s>»",
        ),
    ] {
        let (example, notes) = shown("a.jsonl", record.to_string());
        assert_eq!(example, expected, "{record}");
        assert!(!notes.contains("warning"), "{notes}");
    }
    let (example, _) = shown("a.jsonl", r#"{"prompt": 1e3, "completion": 19.90}"#);
    assert_eq!(example, "U:1e3 A:«19.90</s>»");
}

#[test]
fn tool_calls_and_results_keep_all_their_data() {
    let expected = "U:q A:«<tool_call>\n{\"name\": \"f\", \"arguments\": {\"name\": 1}}\n</tool_call></s>»\
        Tool:\n[{\"text\":\"t\",\"score\":2}] A:«a</s>»";
    let arguments = json!({"name": 1});
    for call in [
        json!({"role": "assistant", "tool_calls": [{"name": "f", "args": arguments}]}),
        json!({"role": "assistant", "tool_calls": [], "function_call": {"name": "f", "arguments": arguments}}),
        json!({"role": "tool_call", "name": "f", "content": arguments.to_string()}),
    ] {
        let result = json!({"role": "tool", "content": [{"text": "t", "score": 2}]});
        let record = json!({"messages": [turn("user", "q"), call, result, turn("assistant", "a")]});
        assert_eq!(shown("a.jsonl", record.to_string()).0, expected);
    }
}

#[test]
fn a_switch_is_not_reasoning_and_a_cell_may_hold_turns() {
    let (example, notes) = shown(
        "a.jsonl",
        r#"{"prompt": "q", "completion": "a", "reasoning": "off"}"#,
    );
    assert_eq!(example, "U:q A:«a</s>»");
    assert_says(&notes, &["not used: \"reasoning\""]);
    let cell = json!([turn("user", "q")]).to_string().replace('"', "\"\"");
    assert_eq!(
        shown(
            "a.csv",
            format!("prompt,completion,images\n\"{cell}\",a,[]")
        )
        .0,
        example
    );
}

#[test]
fn unused_keys_are_named_once() {
    let named = json!({"role": "user", "content": "q", "name": "Ann"});
    let record = json!({"messages": [named, turn("assistant", "a")], "id": 1, "label": "tides", "note": "", "input": "q"});
    let (_, notes) = shown("a.jsonl", format!("{record}\n{record}"));
    assert_says(
        &notes,
        &["not used: \"id\", \"label\", \"input\", \"name\"\n"],
    );
    assert_eq!(notes.matches("\"id\"").count(), 1);
}

#[test]
fn keys_that_would_change_the_meaning_are_refused() {
    let system = turn("system", "one");
    for (record, words) in [
        (
            json!({"prompt": "q", "completion": "a", "label": false}),
            "bad example",
        ),
        (
            json!({"prompt": "q", "completion": "a", "label": "FALSE"}),
            "bad example",
        ),
        (
            json!({"prompt": "q", "completion": "a", "weight": 0.5}),
            "repeat a record",
        ),
        (
            json!({"question": "q", "choices": ["a", "b"], "answer": "a"}),
            "no place for it",
        ),
        (
            json!({"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "kwargs": {"a": 1}}]}]}),
            "expected a tool call",
        ),
        (
            json!({"prompt": "q", "completion": "a", "rejected": "b"}),
            "a preference needs two answers",
        ),
        (json!({"text": "t", "images": ["a.png"]}), "only text"),
        (
            json!({"prompt": "q", "completion": ["red", "green"]}),
            "choose one",
        ),
        (
            json!({"prompt": "q", "completion": null, "text": "t"}),
            "\"completion\" is null",
        ),
        (
            json!({"messages": [turn("user", "q")], "context": "c"}),
            "no place for it",
        ),
        (json!({"messages": [system], "system": "two"}), "keep one"),
        (
            json!({"conversations": [{"from": "function_call", "value": "f(1)"}]}),
            "expected a tool call",
        ),
    ] {
        assert_refused(read("a.jsonl", record.to_string()), &["line 1", words]);
    }
    assert_refused(
        read("a.jsonl", r#"{"text": "a", "text": "b"}"#),
        &["appears twice"],
    );
}

#[test]
fn a_table_gives_every_row_or_names_the_line() {
    let pairs = vec![Record::pair("a", "5\" b"), Record::pair("c", "d")];
    for content in [
        "Text,\nprompt,completion\na,5\" b\nc,d".to_owned(),
        "prompt,completion\na,\"5\"\" b\"\n\u{FEFF}prompt,completion\nc,d\n".to_owned(),
        format!("{}prompt,completion\na,5\" b\nc,d", "title\n".repeat(20)),
    ] {
        assert_eq!(read("a.csv", content).unwrap(), pairs);
    }
    for (name, content, words) in [
        (
            "a.csv",
            "prompt,completion\na,b\nc,\"d\ne,f\ng,the \"end\"\n",
            ["line 3", "on line 5"],
        ),
        (
            "a.tsv",
            "prompt\tcompletion\n\"To be\" is?\tb\n",
            ["line 2", "double each quote"],
        ),
        (
            "a.csv",
            "Our data\nask;reply\na;b",
            ["line 2", "\"ask\", \"reply\""],
        ),
        (
            "a.csv",
            "prompt,completion,,\na,b, and more,\n",
            ["line 2", "under 2 columns"],
        ),
    ] {
        assert_refused(read(name, content), &words);
    }
}

#[test]
fn two_stray_quotes_are_refused_and_a_text_on_several_lines_is_not() {
    let rows = "\na,b\nc,\"d\ne,f, too\n\ng,5\"\n";
    assert_refused(
        read("a.csv", format!("prompt,completion{rows}")),
        &[
            "line 3: a quoted cell holds lines that look like rows",
            "`trust_quotes`",
        ],
    );
    let spaced = "prompt, completion\n\"5 inch, pipe\nlong, hose\nsize 3\", nut\n";
    assert_refused(read("a.csv", spaced), &["look like rows"]);
    let scratch = Scratch::new();
    let path = scratch.write("a.csv", format!("prompt,completion{rows}"));
    let mut trusting = DataOptions::default();
    trusting.trust_quotes = true;
    assert_eq!(Record::read_all_with(path, &trusting).unwrap().len(), 2);
    assert_eq!(
        read("a.csv", format!("\"prompt\",\"completion\"{rows}"))
            .unwrap()
            .len(),
        2
    );
    for text in [
        "Dear Ann,\nyes, please",
        "Done.\nThanks,",
        "def f():\n  return a,b",
        "yes\n",
        "Total:\n$1,200",
        "x = 1\nprint(x,y)",
        "ANN:\nBut hear me,--",
    ] {
        let found = read("a.csv", format!("prompt,completion\nc,\"{text}\"\n"));
        assert_eq!(found.unwrap(), [Record::pair("c", text)]);
    }
}

#[test]
fn a_label_beside_a_text_is_never_passed_over() {
    for (name, content, column) in [
        ("a.csv", "text,label\nsea,salt\n", "label"),
        ("a.csv", "id,text,Department\n1,sea,salt\n", "department"),
        ("a.jsonl", r#"{"text": "sea", "label_id": 0}"#, "label_id"),
        ("a.csv", "text,class_id\nsea,0\n", "class_id"),
        ("a.csv", "id,text,language\n1,sea,en\n", "language"),
        (
            "a.jsonl",
            r#"{"text": "sea", "entities": [{"a": 1}]}"#,
            "entities",
        ),
    ] {
        assert_refused(
            read(name, content),
            &[&format!("prompt=text,completion={column}"), "text=text"],
        );
    }
    let corpus = r#"{"text": "sea", "id": 1, "source_url": "a", "token_count": 1, "title": "a", "meta": {"a": 1}}"#;
    assert_eq!(read("a.jsonl", corpus).unwrap().len(), 1);

    let scratch = Scratch::new();
    scratch.model("chat");
    scratch.write("a.csv", "text,label\nthe sea,salt\n");
    let line = "finetune -m chat --data a.csv --out out --dry-run";
    scratch.run(line).refused(&["--columns"]);
    assert_says(
        &scratch
            .run(&format!("{line} --columns text=text"))
            .ok()
            .stdout,
        &["«the sea"],
    );
    scratch.run("perplexity -m chat --data a.csv").ok();
}

#[test]
fn text_parts_start_lines_and_long_integers_keep_their_digits() {
    let parts = ["Sum these", "12", "30"].map(|text| json!({"type": "text", "text": text}));
    let record = json!({"messages": [{"role": "user", "content": parts}, turn("assistant", "42")]});
    assert_eq!(
        shown("a.jsonl", record.to_string()).0,
        "U:Sum these\n12\n30 A:«42</s>»"
    );

    let scratch = Scratch::new();
    scratch.model("chat");
    let template = "{% set a = messages[1].tool_calls[0].function.arguments if messages[1] %}\
        {{ messages[0].content }}{% if a %}{{ messages[1].tool_calls[0].function.name }}\
        {{ a | tojson }} {{ a.n }} {{ a }}{{ eos_token }}{% endif %}";
    scratch.write("chat/chat_template.jinja", template);
    for digits in [
        "89014103211118510720".to_owned(),
        format!("-{}", "7".repeat(40)),
    ] {
        let arguments = format!(r#"{{"n": {digits}}}"#);
        for written in [arguments.clone(), json!(arguments).to_string()] {
            let call = format!(
                r#"{{"role": "assistant", "tool_calls": [{{"name": "f", "arguments": {written}}}]}}"#
            );
            let data = scratch.write(
                "a.jsonl",
                format!(r#"{{"messages": [{}, {call}]}}"#, turn("user", "q")),
            );
            let (example, _) = dry_run(LoadOptions::new(scratch.path("chat")), &data, 400);
            assert_eq!(
                example,
                format!("q«f{arguments} {digits} {{'n': {digits}}}</s>»")
            );
        }
    }
}

#[test]
fn a_speaker_who_follows_itself_in_a_transcript_goes_on_with_its_turn() {
    let start = "\n\nHuman: q\n\nAssistant: a\n\nAssistant: ";
    let record = json!({"chosen": format!("{start}b"), "rejected": format!("{start}c")});
    let side = |end: &str| {
        json!([
            turn("user", "q"),
            turn("assistant", &format!("a\n\nAssistant: {end}"))
        ])
    };
    assert_eq!(
        Record::from_json(record).unwrap(),
        Record::from_json(json!({"chosen": side("b"), "rejected": side("c")})).unwrap()
    );
}

#[test]
fn a_folder_gives_its_data_and_not_its_notes_or_its_held_out_files() {
    let shard = |split: &str, hash: &str| format!("data/{split}-00000-of-00001-{hash}.jsonl");
    let shards = [
        shard("training", "a1b"),
        shard("testing", "c2d"),
        shard("train_gen", "e3f"),
    ];
    for names in [
        &[
            "data.jsonl",
            "DATASHEET.md",
            "requirements.txt",
            "README_zh.txt",
            "config.json",
            "notes.txt",
        ][..],
        &["alpaca_data.jsonl", "heldout_eval.jsonl", "squad-dev.jsonl"],
        &["data.jsonl", "data.jsonl.gz"],
        &["book.txt", "README.md", "LICENSE.txt"],
        &shards.each_ref().map(String::as_str),
    ] {
        let scratch = Scratch::new();
        for name in names {
            scratch.write(&format!("set/{name}"), json!({"text": name}).to_string());
        }
        assert_eq!(
            Record::read_all(scratch.path("set")).unwrap(),
            [Record::text(names[0])]
        );
    }
}

#[test]
fn a_text_file_with_its_own_start_token_gets_no_second() {
    assert_eq!(shown("a.txt", "<s>yes").0, "«yes»");
}

#[test]
fn an_encoding_is_named_and_never_guessed() {
    let scratch = Scratch::new();
    let path = scratch.write("a.csv", b"prompt,completion\nCaf\xE9?,\x93Oui\x94 \x80");
    assert_refused(
        Record::read_all(&path),
        &["line 2 is not UTF-8", "`encoding`"],
    );
    let named = |name: &str| DataOptions::default().with_encoding(name.parse().unwrap());
    let records = Record::read_all_with(&path, &named("cp1252")).unwrap();
    assert_eq!(records, [Record::pair("Café?", "“Oui” €")]);
    let cut_short = scratch.write("a.txt", b"ok\n\x93");
    assert_refused(
        Record::read_all_with(cut_short, &named("shift_jis")),
        &["line 2 is not Shift_JIS"],
    );

    let line = format!("\u{FEFF}{}\n", json!({"messages": [turn("user", "é")]}));
    let joined = Record::read_all_with(scratch.write("a.jsonl", line.repeat(2)), &named("cp1252"));
    assert_eq!(
        joined.unwrap(),
        vec![Record::chat(vec![Message::new(Role::User, "é")]); 2]
    );
}

#[test]
fn limits_allow_their_own_number() {
    let nested = |levels: usize| {
        let inner = levels - 1;
        format!(
            "{{\"text\": \"a\", \"meta\": {}{}}}",
            "[".repeat(inner),
            "]".repeat(inner)
        )
    };
    assert_eq!(read("a.jsonl", nested(128)).unwrap().len(), 1);
    assert_refused(read("a.jsonl", nested(129)), &["recursion limit"]);
    let titled = format!("{}prompt,completion\na,b", "title\n".repeat(21));
    assert_refused(read("a.csv", titled), &["no header row"]);

    let scratch = Scratch::new();
    let start = Start::Lora(LoadOptions::new(scratch.model("chat")));
    let job = TrainJob::new(start, scratch.path("set"), scratch.path("out"));
    scratch.write(&format!("set/{}a.txt", "d/".repeat(16)), "yes");
    assert_eq!(job.dry_run(&device(), &()).unwrap().example, "<s>«yes»");
    scratch.write(&format!("set/{}a.txt", "d/".repeat(17)), "yes");
    assert_refused(job.dry_run(&device(), &()), &["more than 16 deep"]);
}
