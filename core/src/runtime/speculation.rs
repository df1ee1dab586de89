//! Guesses the next tokens from what followed the last few before.

/// A shorter match is wrong too often to be worth a prefill step.
const SHORTEST_MATCH: usize = 2;
const LONGEST_MATCH: usize = 8;

/// Up to `count` tokens that followed the longest, and then the latest, earlier occurrence of the ending.
pub fn guess(tokens: &[u32], count: usize) -> Vec<u32> {
    let matching = |end: usize| {
        tokens[..end]
            .iter()
            .rev()
            .zip(tokens.iter().rev())
            .take(LONGEST_MATCH)
            .take_while(|(a, b)| a == b)
            .count()
    };
    match (1..tokens.len()).map(|end| (matching(end), end)).max() {
        // Where the copy reaches the end, the text is repeating itself, and so goes round again.
        Some((SHORTEST_MATCH.., end)) => {
            tokens[end..].iter().cycle().take(count).copied().collect()
        }
        _ => Vec::new(),
    }
}
