//! The tests that a team declares for a plugin, and how their list is read.

mod matcher;
mod test;
#[cfg(test)]
mod tests;
mod text;

use std::{fmt, sync::Arc};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor},
};

use self::test::{Key, Section};
pub(crate) use self::{
    matcher::Matcher,
    test::{Call, CallFailure, Expect, Test},
    text::{Chunks, Headers, Property},
};
use super::printable;

/// A valid list of tests, which is cheap to clone. It is made by deserializing YAML or JSON, and
/// an error names the test at fault. Tests may hold tokens, so `Debug` prints only their names.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct PluginTests(Arc<[Test]>);

impl PluginTests {
    /// How many tests there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there is no test.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The names of the tests, in their order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.iter().map(|test| test.name.as_str())
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Test> {
        self.0.iter()
    }
}

impl fmt::Debug for PluginTests {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.names()).finish()
    }
}

impl Serialize for PluginTests {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0[..].serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PluginTests {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ListVisitor)
    }
}

struct ListVisitor;

impl<'de> Visitor<'de> for ListVisitor {
    type Value = PluginTests;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of tests, each of which starts with `- name:`")
    }

    fn visit_unit<E>(self) -> Result<PluginTests, E> {
        Ok(PluginTests::default())
    }

    fn visit_none<E>(self) -> Result<PluginTests, E> {
        Ok(PluginTests::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<PluginTests, A::Error> {
        let mut list = List::default();
        loop {
            // The test is filled in place, so that its name is known after an error.
            let mut test = Test::default();
            let checked = match items.next_element_seed(TestReader(&mut test)) {
                Ok(None) => return Ok(PluginTests(list.tests.into())),
                Ok(Some(())) => list.admit(&test),
                Err(error) => Err(error.to_string()),
            };
            checked.map_err(|cause| match test.name.as_str() {
                "" => de::Error::custom(format_args!("test {}: {cause}", list.tests.len() + 1)),
                name => {
                    de::Error::custom(format_args!("test \"{}\": {cause}", printable(name, 80)))
                }
            })?;
            list.tests.push(test);
        }
    }
}

/// The tests so far, and how much of the limits they use.
#[derive(Default)]
struct List {
    tests: Vec<Test>,
    bytes: usize,
    regexes: usize,
}

impl List {
    fn admit(&mut self, test: &Test) -> Result<(), String> {
        self.bytes += serde_json::to_vec(test).map_err(|error| error.to_string())?.len();
        let matchers = test.expect.matchers();
        self.regexes += matchers.filter(|matcher| matches!(matcher, Matcher::Matches(_))).count();
        if self.tests.len() == MAX_TESTS {
            Err(format!("a plugin has at most {MAX_TESTS} tests"))
        } else if self.bytes > MAX_MIB << 20 {
            Err(format!("the tests are larger than the limit of {MAX_MIB} MiB"))
        } else if self.regexes > MAX_REGEXES {
            Err(format!("the tests have more than the limit of {MAX_REGEXES} regexes"))
        } else if self.tests.iter().any(|earlier| earlier.name == test.name) {
            Err("an earlier test has the same name".into())
        } else {
            test.validate()
        }
    }
}

struct TestReader<'a>(&'a mut Test);

impl<'de> DeserializeSeed<'de> for TestReader<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for TestReader<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a test, with the keys name and expect")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let test = self.0;
        while let Some(key) = entries.next_key()? {
            match key {
                Key::Name => test.name = entries.next_value::<text::Text>()?.0.trim().into(),
                Key::Request => Section(test.request) = entries.next_value()?,
                Key::Calls => Section(test.calls) = entries.next_value()?,
                Key::Upstream => Section(test.upstream) = entries.next_value()?,
                Key::Properties => Section(test.properties) = entries.next_value()?,
                Key::Expect => Section(test.expect) = entries.next_value()?,
            }
        }
        Ok(())
    }
}

const MAX_TESTS: usize = 200;
const MAX_MIB: usize = 1;
const MAX_REGEXES: usize = 500;
