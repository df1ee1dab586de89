//! What a user may type or paste to name a model on the Hub.

use percent_encoding::percent_decode_str;
use regex_lite::Regex;

/// A repository, and the branch, tag or commit of it to read.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelId {
    /// The repository is written as `owner/name`.
    pub repository: String,
    pub revision: String,
}

impl ModelId {
    /// Reads `owner/name`, `owner/name@revision`, or the address of a model's page or of one of its files.
    pub fn parse(text: &str) -> Option<Self> {
        const REPOSITORY: &str = r"(\w[\w.-]*/\w[\w.-]*?)";
        const SITE: &str = r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co)";
        // A folder inside a repository may hold another model, so its address is not taken for the whole.
        const PAGE: &str =
            r"(?:\.git|/tree/([^/?#]+)|/(?:blob|resolve)/([^/?#]+)/[^/?#]+)?/?(?:[?#].*)?";

        let address = Regex::new(&format!("^{SITE}/{REPOSITORY}{PAGE}$")).expect("valid");
        let typed = Regex::new(&format!(r"^(?:hf:(?://)?)?{REPOSITORY}(?:@(\w[\w./-]*))?$"))
            .expect("valid");
        let text = text.trim();
        let parts = address.captures(text).or_else(|| typed.captures(text))?;
        // The first group is the repository. The second or, in a file's address, the third is the revision.
        let named = parts.get(2).or(parts.get(3));
        let escaped = named.map_or("main", |revision| revision.as_str());
        let revision = percent_decode_str(escaped).decode_utf8().ok()?;
        // A revision names a file in the cache too.
        let stays_inside = !revision.contains("..") && !revision.contains('\\');
        stays_inside.then(|| Self {
            repository: parts[1].into(),
            revision: revision.into(),
        })
    }
}
