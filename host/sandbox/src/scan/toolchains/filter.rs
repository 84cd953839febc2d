//! Writing a settings file anew with only its listed keys, and no comment or login.

use execd_policy::tool_settings::{CERTIFICATE_KEYS, Format};
use execd_proto::env::{TRUST_STORE, matches, without_logins};

const QUOTES: [char; 2] = ['"', '\''];
/// The parser recurses, so this also bounds its stack.
const MAX_XML_NODES: u32 = 4096;

pub struct Filter {
    keys: &'static str,
    /// The values that name CA files.
    pub certificates: Vec<String>,
}

impl Filter {
    pub fn new(keys: &'static str) -> Self {
        Self { keys, certificates: Vec::new() }
    }

    /// What is kept of `text`, or `None` if that is malformed.
    pub fn apply(&mut self, format: Format, text: &str) -> Option<String> {
        let lines = match format {
            Format::Toml => {
                let mut table = text.parse().ok()?;
                self.table(&mut table, &[]);
                return Some(table.to_string());
            }
            Format::Xml => {
                let options = roxmltree::ParsingOptions { nodes_limit: MAX_XML_NODES, ..Default::default() };
                let document = roxmltree::Document::parse_with_options(text.trim_start(), options).ok()?;
                return Some(self.element(document.root_element(), &[]));
            }
            Format::Lines => self.lines(text),
            Format::Properties => self.lines(&joined(text)),
            Format::Python => self.python(text),
            Format::Yaml => self.yaml(text),
            Format::Ssh => self.ssh(text),
            Format::Versions => text.lines().filter_map(versions).collect(),
            Format::KnownHosts => text.lines().filter_map(known_host).collect(),
        };
        Some(lines.iter().flat_map(|line| [line, "\n"]).collect())
    }

    fn keeps(&self, path: &[&str]) -> bool {
        self.keys.split_whitespace().any(|key| {
            key.split('/').count() == path.len()
                && key.split('/').zip(path).all(|(key, name)| matches(key, name))
        })
    }

    /// What is kept of the value at `path`.
    fn value(&mut self, path: &[&str], value: &str) -> Option<String> {
        // Every JDK's trust store has this password, and Java cannot read one without it.
        let is_usual = path == ["systemProp.javax.net.ssl.trustStorePassword"] && value == "changeit";
        let name = *path.last().filter(|_| is_usual || self.keeps(path))?;
        if CERTIFICATE_KEYS.split_whitespace().any(|it| it == name) {
            self.certificates.push(value.trim().trim_matches(QUOTES).into());
        }
        let stores = value.split_whitespace().filter_map(|it| it.strip_prefix(TRUST_STORE));
        self.certificates.extend(stores.map(String::from));
        Some(without_logins(name, value))
    }

    /// `KEY=VALUE`, or Yarn's `KEY "VALUE"`.
    fn lines(&mut self, text: &str) -> Vec<String> {
        let kept = text.lines().map(without_comment).filter_map(|line| {
            let (key, rest) = line.trim().split_once(['=', ' ', '\t'])?;
            let value = rest.trim_start_matches(['=', ' ', '\t']);
            let start = line.trim().strip_suffix(value)?;
            Some(format!("{start}{}", self.value(&[key.trim_matches(QUOTES)], value)?))
        });
        kept.collect()
    }

    fn python(&mut self, text: &str) -> Vec<String> {
        let (mut kept, mut section, mut last) = (Vec::new(), None, None::<(usize, String)>);
        for line in text.lines().map(without_comment).filter(|it| !it.trim().is_empty()) {
            if let Some((_, key)) = last.as_ref().filter(|(indent, _)| indent_of(line) > *indent) {
                kept.extend(self.value(&[key], line.trim()).map(|value| format!("    {value}")));
            } else if line.trim().starts_with('[') {
                (section, last) = (Some(line.trim().to_owned()), None);
            } else if let Some((key, value)) = line.split_once(['=', ':']) {
                let key = key.trim().trim_start_matches("--").to_lowercase().replace('_', "-");
                if let Some(value) = self.value(&[&key], value.trim()) {
                    kept.extend(section.take().into_iter().chain([format!("{key} = {value}")]));
                }
                last = Some((indent_of(line), key));
            }
        }
        kept
    }

    /// Block maps, and lists of plain values. Lines stay as they are, since Ruby reads a key by how it is written.
    fn yaml(&mut self, text: &str) -> Vec<String> {
        // Each key above the current line: its indent, its name, and its own line until that is kept.
        let (mut kept, mut above) = (Vec::new(), Vec::<(usize, String, Option<String>)>::new());
        let mut lines = text.lines().map(without_comment).filter(|it| !it.trim().is_empty());
        while let Some(line) = lines.next() {
            let (indent, item) = (indent_of(line), line.trim().strip_prefix("- "));
            above.retain(|it| it.0 < indent || (it.0 == indent && item.is_some()));
            let pair = || line.split_once(": ").or_else(|| Some((line.trim_end().strip_suffix(':')?, "")));
            let Some((key, value)) = item.map(|it| ("", it)).or_else(pair) else { continue };
            let (name, mut value) = (key.trim().trim_matches(QUOTES).to_owned(), value.trim().to_owned());
            while value.starts_with('[')
                && !value.ends_with(']')
                && let Some(more) = lines.next()
            {
                value.extend([" ", more.trim()]);
            }
            if value.is_empty() {
                above.push((indent, name, Some(format!("{key}:"))));
                continue;
            }
            let path = Vec::from_iter(above.iter().map(|it| &*it.1).chain(item.is_none().then_some(&*name)));
            let is_plain = !value.starts_with(['{', '|', '>', '*', '&']) && !value.contains(": ");
            if let Some(value) = is_plain.then(|| self.value(&path, &value.replace(']', " ]"))).flatten() {
                let value = value.replace(" ]", "]");
                kept.extend(above.iter_mut().filter_map(|it| it.2.take()));
                kept.push(if item.is_some() {
                    format!("{:indent$}- {value}", "")
                } else {
                    format!("{key}: {value}")
                });
            }
        }
        kept
    }

    fn table(&mut self, table: &mut toml::Table, path: &[&str]) {
        table.retain(|name, value| self.toml(value, &[path, &[name]].concat()));
    }

    /// Says whether anything is left of it.
    fn toml(&mut self, value: &mut toml::Value, path: &[&str]) -> bool {
        match value {
            toml::Value::String(text) => self.value(path, text).map(|kept| *text = kept).is_some(),
            toml::Value::Array(items) => {
                items.retain_mut(|item| self.toml(item, path));
                !items.is_empty()
            }
            toml::Value::Table(table) => {
                self.table(table, path);
                !table.is_empty()
            }
            _ => self.keeps(path),
        }
    }

    /// `path` leads to it from the top element.
    fn element(&mut self, node: roxmltree::Node, path: &[&str]) -> String {
        let mut inner = String::new();
        for child in node.children().filter(roxmltree::Node::is_element) {
            inner += &self.element(child, &[path, &[child.tag_name().name()]].concat());
        }
        if node.first_element_child().is_none() {
            let text =
                String::from_iter(node.children().filter(|it| it.is_text()).filter_map(|it| it.text()));
            inner =
                self.value(path, text.trim()).unwrap_or_default().replace('&', "&amp;").replace('<', "&lt;");
        }
        let name = node.tag_name().name();
        if inner.is_empty() { inner } else { format!("<{name}>{inner}</{name}>\n") }
    }

    fn ssh(&mut self, text: &str) -> Vec<String> {
        let (mut kept, mut block, mut skips) = (Vec::new(), None, false);
        for line in text.lines().map(without_comment) {
            let (key, value) = ssh_words(line);
            if key == "host" || key == "match" {
                skips = key == "match" && value.to_lowercase().contains("exec");
                block = Some(line.trim().to_owned());
            } else if !skips && self.keeps(&[&key]) {
                kept.extend(block.take().into_iter().chain([format!("    {}", line.trim())]));
            }
        }
        kept
    }
}

/// A line's keyword in lower case, and the rest.
pub fn ssh_words(line: &str) -> (String, &str) {
    let (key, rest) = line.trim().split_once([' ', '\t', '=']).unwrap_or_default();
    (key.to_lowercase(), rest.trim_start_matches([' ', '\t', '=']))
}

/// In Java's properties a backslash that is not escaped joins lines, and one may stand before a colon.
fn joined(text: &str) -> String {
    let goes_on = |line: &str| (line.len() - line.trim_end_matches('\\').len()) % 2 == 1;
    let parts = text.lines().flat_map(|it| if goes_on(it) { [&it[..it.len() - 1], ""] } else { [it, "\n"] });
    String::from_iter(parts).replace("\\:", ":")
}

fn without_comment(line: &str) -> &str {
    let starts_word = |at: &usize| line[..*at].chars().next_back().is_none_or(char::is_whitespace);
    &line[..line.match_indices(['#', ';']).map(|(at, _)| at).find(starts_word).unwrap_or(line.len())]
}

fn indent_of(line: &str) -> usize {
    line.len() - line.trim_start().len()
}

/// A line of `.tool-versions`.
fn versions(line: &str) -> Option<String> {
    let words = Vec::from_iter(without_comment(line).split_whitespace());
    let is_version = |it: &&str| {
        it.contains(|it: char| it.is_ascii_digit()) || ["latest", "lts", "stable", "system"].contains(it)
    };
    let is_plain = |it: &&str| it.len() < 32 && !it.contains(['=', '@']);
    (words.len() > 1 && words[1..].iter().all(is_version) && words.iter().all(is_plain))
        .then(|| words.join(" "))
}

/// A marker, the hosts and their public key, without the comment.
fn known_host(line: &str) -> Option<String> {
    let words = Vec::from_iter(without_comment(line).split_whitespace());
    let words = words.get(..if words.first()?.starts_with('@') { 4 } else { 3 })?;
    words.last()?.starts_with("AAAA").then(|| words.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_backslash_draws_the_next_line_into_a_value_only_where_the_tool_would() {
        let kept = |format, text| Filter::new("a").apply(format, text).unwrap();
        assert_eq!(kept(Format::Lines, "a=x\\\ntoken=secret\n"), "a=x\\\n");
        assert_eq!(kept(Format::Properties, "a=x\\\\\ntoken=secret\n"), "a=x\\\\\n");
        assert_eq!(kept(Format::Properties, "a=x\\:\\\r\ny\r\ntoken=secret"), "a=x:y\n");
    }
}
