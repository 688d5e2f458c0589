//! Parses `WWW-Authenticate` as leniently as Docker's tools do: whatever does not parse is skipped.

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum Challenge {
    Bearer(TokenService),
    Basic,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct TokenService {
    pub(crate) realm: String,
    pub(crate) service: Option<String>,
    pub(crate) scope: Option<String>,
}

impl TokenService {
    pub(crate) fn scopes(&self) -> impl Iterator<Item = &str> {
        self.scope.iter().flat_map(|scope| scope.split_whitespace())
    }

    /// Adds the scope that the session needs, since a challenge may name only a placeholder.
    /// Some services read only the first scope, so the caller says where it goes.
    pub(crate) fn add_scope(&mut self, own: &str, is_first: bool) {
        let mut scopes: Vec<_> = self.scopes().collect();
        if !scopes.contains(&own) {
            scopes.insert(if is_first { 0 } else { scopes.len() }, own);
        }
        self.scope = Some(scopes.join(" "));
    }
}

/// Returns at most one challenge of each kind, Bearer first.
pub(crate) fn parse<'a>(headers: impl Iterator<Item = &'a str>) -> Vec<Challenge> {
    let (mut bearer, mut basic) = (TokenService::default(), false);
    for mut rest in headers {
        let mut in_bearer = false;
        while !rest.is_empty() {
            rest = rest.trim_start_matches(SEPARATORS);
            let (word, after) = rest
                .split_at(rest.find(|c| SEPARATORS.contains(&c) || c == '=').unwrap_or(rest.len()));
            let word = word.to_ascii_lowercase();
            let Some(after) = after.trim_start().strip_prefix('=') else {
                basic |= word == "basic";
                in_bearer = word == "bearer" && bearer.realm.is_empty();
                rest = after;
                continue;
            };
            let text;
            (text, rest) = value(after.trim_start());
            match word.as_str() {
                "realm" if in_bearer => bearer.realm = text,
                "service" if in_bearer => bearer.service = Some(text),
                "scope" if in_bearer => bearer.scope = Some(text),
                _ => {}
            }
        }
    }
    let bearer = (!bearer.realm.is_empty()).then_some(Challenge::Bearer(bearer));
    bearer.into_iter().chain(basic.then_some(Challenge::Basic)).collect()
}

/// A quoted or bare value, and what follows it.
fn value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (bare, rest) = text.split_at(text.find(SEPARATORS).unwrap_or(text.len()));
        return (bare.to_owned(), rest);
    };
    let (mut value, mut chars) = (String::new(), quoted.chars());
    loop {
        match chars.next() {
            Some('"') | None => return (value, chars.as_str()),
            Some('\\') => value.extend(chars.next()),
            Some(other) => value.push(other),
        }
    }
}

const SEPARATORS: [char; 3] = [' ', '\t', ','];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_challenge() {
        let expected = Challenge::Bearer(TokenService {
            realm: "https://auth.example/token?a=b".into(),
            service: Some("registry".into()),
            scope: None,
        });
        for header in [
            r#"Bearer realm="https://auth.example/token?a=b",service="registry""#,
            r#"bearer Service = "registry" , REALM="https://auth.example/token?a=b","#,
            r#"Bearer realm=https://auth.example/token?a=b service=registry"#,
            r#"Negotiate YII=, Bearer error="a, \"Basic\" b",realm="https://auth.example/token?a=b",service="registry"#,
        ] {
            assert_eq!(parse([header].into_iter()), std::slice::from_ref(&expected), "{header}");
        }
    }

    #[test]
    fn both_kinds_in_one_header_or_two() {
        let bearer = TokenService {
            realm: "/t".into(),
            service: None,
            scope: Some("repository:a:pull,push".into()),
        };
        let expected = [Challenge::Bearer(bearer), Challenge::Basic];
        let (basic, bearer) =
            (r#"Basic realm="x""#, r#"Bearer realm="/t",scope="repository:a:pull,push""#);
        assert_eq!(parse([basic, bearer].into_iter()), expected);
        assert_eq!(parse([format!("{bearer}, {basic}").as_str()].into_iter()), expected);
    }

    #[test]
    fn fuzz_junk_before_a_challenge_does_not_hide_it() {
        let pieces = ["=", ",", " ", "\"", "\\", "é", "realm", "Bearer", "\t", "\u{a0}"];
        for mut rng in larder_testkit::fuzz::cases(5000) {
            let junk: String =
                (0..rng.usize(..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert_eq!(
                parse([junk.as_str(), "Basic"].into_iter()).last(),
                Some(&Challenge::Basic),
                "{junk}"
            );
        }
    }
}
