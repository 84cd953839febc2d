//! A config file, held so that one key can be set and every other byte stays.

use std::collections::BTreeMap;

use super::lexer::{Lexer, Token};
use super::{MAX_BYTES, MAX_SETTINGS};

/// Each key repeats its section's name.
const MAX_HEADER: usize = 1024;

/// `section` and `name` are in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub section: String,
    pub subsection: Option<String>,
    pub name: String,
}

/// The values of each key, in order.
pub type Settings = BTreeMap<Key, Vec<String>>;

/// The text of one config file.
#[derive(Clone, Default)]
pub struct Config(Vec<Section>);

/// The first holds what comes before any header.
#[derive(Clone, Default)]
struct Section {
    name: String,
    subsection: Option<String>,
    header: Vec<u8>,
    lines: Vec<Line>,
}

#[derive(Clone)]
struct Line {
    text: Vec<u8>,
    /// A name and its value.
    setting: Option<(String, String)>,
}

impl Config {
    /// `None` if git would refuse it, or it is past the limits.
    pub fn parse(text: &[u8]) -> Option<Self> {
        if text.len() > MAX_BYTES || text.contains(&0) {
            return None;
        }
        let mut input = Lexer::new(text);
        let start = Section { header: text[..text.len() - input.rest.len()].into(), ..Section::default() };
        let (mut sections, mut count) = (vec![start], 0);
        while !input.rest.is_empty() {
            let before = input.rest;
            let token = input.token()?;
            let text = before[..before.len() - input.rest.len()].to_vec();
            let setting = match token {
                Token::Header(whole) => {
                    sections.push(Section::new(&whole, text)?);
                    continue;
                }
                Token::Setting(name, None) => Some((name, "true".into())),
                Token::Setting(name, Some(value)) => Some((name, String::from_utf8_lossy(&value).into())),
                Token::Blank => None,
            };
            count += usize::from(setting.is_some());
            sections.last_mut()?.lines.push(Line { text, setting });
        }
        (count <= MAX_SETTINGS).then_some(Self(sections))
    }

    pub(super) fn text(&self) -> Vec<u8> {
        let parts =
            self.0.iter().flat_map(|it| [&it.header].into_iter().chain(it.lines.iter().map(|it| &it.text)));
        parts.flatten().copied().collect()
    }

    /// What it sets.
    pub fn settings(&self) -> Settings {
        let mut all = Settings::new();
        for Section { name: section, subsection, lines, .. } in &self.0 {
            for (name, value) in lines.iter().filter_map(|it| it.setting.clone()) {
                let key = Key { section: section.clone(), subsection: subsection.clone(), name };
                all.entry(key).or_default().push(value);
            }
        }
        all
    }

    pub(super) fn has_comment(&self, key: &Key, comment: &str) -> bool {
        self.0.iter().filter(|it| it.holds(key)).flat_map(|it| &it.lines).any(|it| it.is_comment(comment))
    }

    pub(super) fn add_comment(&mut self, key: &Key, comment: &str) {
        self.add(key, Line { text: format!("\t# {comment}\n").into(), setting: None });
    }

    pub(super) fn remove_comment(&mut self, key: &Key, comment: &str) {
        self.retain(key, |line| !line.is_comment(comment));
    }

    /// Gives a key exactly these values. The lines that have them already stay.
    pub(super) fn set(&mut self, key: &Key, values: &[String]) {
        let mut rest = values;
        self.retain(key, |line| match &line.setting {
            Some((name, value)) if *name == key.name => {
                rest.first() == Some(value) && rest.split_off_first().is_some()
            }
            _ => true,
        });
        for value in rest {
            let text = format!("\t{} = {}\n", spelled(&key.name), quote_value(value)).into();
            self.add(key, Line { text, setting: Some((key.name.clone(), value.clone())) });
        }
        self.0.retain(|it| !it.holds(key) || !it.lines.iter().all(Line::is_blank));
    }

    fn retain(&mut self, key: &Key, mut keep: impl FnMut(&Line) -> bool) {
        self.0.iter_mut().filter(|it| it.holds(key)).for_each(|it| it.lines.retain(&mut keep));
    }

    /// Adds a line to the last section that holds `key`, before any blank lines that end it.
    fn add(&mut self, key: &Key, line: Line) {
        let index = self.0.iter().rposition(|it| it.holds(key)).unwrap_or_else(|| {
            self.0.last_mut().into_iter().for_each(Section::end_line);
            let quoted = key.subsection.as_ref().map(|it| format!(" \"{}\"", escape(it)));
            let header = format!("[{}{}]", key.section, quoted.unwrap_or_default()).into();
            let (name, subsection) = (key.section.clone(), key.subsection.clone());
            self.0.push(Section { name, subsection, header, lines: Vec::new() });
            self.0.len() - 1
        });
        let section = &mut self.0[index];
        // The first line is the rest of the header's.
        section.end_line();
        let at = section.lines.iter().rposition(|it| !it.is_blank()).unwrap_or(0) + 1;
        section.lines.insert(at.min(section.lines.len()), line);
    }
}

impl Section {
    fn new(whole: &[u8], header: Vec<u8>) -> Option<Self> {
        let whole = String::from_utf8_lossy(whole);
        let (name, subsection) = whole.split_once('.').map_or((&*whole, None), |(name, it)| (name, Some(it)));
        let subsection = subsection.map(String::from);
        (!name.is_empty() && whole.len() <= MAX_HEADER).then(|| Self {
            name: name.into(),
            subsection,
            header,
            lines: Vec::new(),
        })
    }

    fn holds(&self, key: &Key) -> bool {
        self.name == key.section && self.subsection == key.subsection
    }

    fn end_line(&mut self) {
        match self.lines.last_mut() {
            Some(last) => last.text.extend((!last.text.ends_with(b"\n")).then_some(b'\n')),
            None if self.header.ends_with(b"]") => {
                self.lines.push(Line { text: b"\n".into(), setting: None })
            }
            None => {}
        }
    }
}

impl Line {
    fn is_blank(&self) -> bool {
        self.text.trim_ascii().is_empty()
    }

    fn is_comment(&self, comment: &str) -> bool {
        self.text.trim_ascii().strip_prefix(b"# ") == Some(comment.as_bytes())
    }
}

/// A name as git writes it, for readers that mind its case.
fn spelled(name: &str) -> &str {
    let known =
        ["sparseCheckout", "sparseCheckoutCone", "worktreeConfig", "pushRemote", "pushDefault", "tagOpt"];
    known.into_iter().find(|it| it.eq_ignore_ascii_case(name)).unwrap_or(name)
}

fn escape(text: &str) -> String {
    text.replace('\\', "\\\\").replace('"', "\\\"")
}

fn quote_value(value: &str) -> String {
    let escaped = escape(value).replace('\n', "\\n").replace('\t', "\\t");
    if value.contains([' ', '#', ';', '\r']) { format!("\"{escaped}\"") } else { escaped }
}
