//! The names of repositories, as people type or paste them.

/// `owner/name`, and the revision if an address holds one.
pub(crate) fn parse_hub_name(text: &str) -> Option<(String, Option<String>)> {
    let bare = text
        .trim()
        .trim_start_matches("https://")
        .trim_start_matches("http://")
        .trim_start_matches("www.");
    let address = ["huggingface.co/", "hf.co/"]
        .iter()
        .find_map(|host| bare.strip_prefix(host));
    let parts: Vec<&str> = address
        .map_or(Some(text), |path| path.split(['?', '#']).next())?
        .split('/')
        .collect();
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let (owner, name, revision) = match parts[..] {
        [owner, name] => (owner, name, None),
        [
            owner,
            name,
            "tree" | "blob" | "resolve",
            "refs",
            kind,
            number,
            ..,
        ] if address.is_some() => (owner, name, Some(format!("refs/{kind}/{number}"))),
        [
            owner,
            name,
            "tree" | "blob" | "resolve" | "commit",
            revision,
            ..,
        ] if address.is_some() => (owner, name, Some(revision.to_owned())),
        [owner, name, ..] if address.is_some() => (owner, name, None),
        _ => return None,
    };
    (valid(owner) && valid(name)).then(|| (format!("{owner}/{name}"), revision))
}

#[cfg(test)]
mod tests {
    use super::parse_hub_name;

    #[test]
    fn names_and_pasted_addresses() {
        for text in [
            "a/b",
            "https://huggingface.co/a/b",
            "huggingface.co/a/b/",
            "https://hf.co/a/b?library=x",
        ] {
            assert_eq!(
                parse_hub_name(text),
                Some(("a/b".to_owned(), None)),
                "{text}"
            );
        }
        let blob = "https://huggingface.co/a/b/blob/v2/config.json";
        assert_eq!(
            parse_hub_name(blob),
            Some(("a/b".to_owned(), Some("v2".to_owned())))
        );
        for text in [
            "a",
            "./a",
            "../a",
            "/a/b",
            "a/b/c",
            "a b/c",
            "https://example.org/a/b",
        ] {
            assert_eq!(parse_hub_name(text), None, "{text}");
        }
    }
}
