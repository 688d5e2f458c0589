package main

import (
	"encoding/json"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm"
	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm/types"
)

// Each release here makes one mistake. The first word of its name says what comes of it.
func makeMistake(release string) {
	switch release {
	case "crash-on-a-nil-map":
		var logins map[string]int
		onLogin = func(r *request) { logins[r.user]++ }
	case "crash-on-a-setting-of-another-type":
		onConfigure = func(text []byte) {
			var settings map[string]any
			_ = json.Unmarshal(text, &settings)
			proxywasm.LogDebug(settings["public"].([]string)[0])
		}
	case "crash-on-a-cookie-without-a-value":
		onRequest = func(*request) {
			for _, cookie := range strings.FieldsFunc(header("cookie"), func(it rune) bool { return it == ';' }) {
				proxywasm.LogDebug(strings.Split(cookie, "=")[1])
			}
		}
	case "crash-on-a-path-that-is-no-regexp":
		onLogin = func(r *request) { proxywasm.LogDebugf("%t", regexp.MustCompile(r.path).MatchString("/")) }
	case "crash-by-taking-a-lock-twice":
		var lock sync.Mutex
		onLogin = func(*request) { lock.Lock() }
		onEnd = func(r *request) {
			if r.user != "" && !r.isOrder {
				lock.Unlock()
			}
		}
	case "hang-by-pausing-the-last-chunk":
		onResponseChunk = func(_ *request, size int, _ bool) types.Action {
			if size > 1000 {
				return types.ActionPause
			}
			return types.ActionContinue
		}
	case "hang-by-resuming-the-response-for-the-request":
		onDecision = func(r *request, status string) {
			if status == "200" {
				_ = proxywasm.ResumeHttpResponse()
			} else {
				refuse(403)
			}
		}
	case "hang-in-a-loop-over-a-list-of-addresses":
		onRequest = func(*request) {
			for addresses := header("x-forwarded-for"); strings.Contains(addresses, ","); {
				addresses = addresses[strings.Index(addresses, ","):]
			}
		}
	case "leak-a-goroutine-for-each-request":
		done := make(chan struct{})
		onRequest = func(*request) { go func() { <-done }() }
	case "leak-responses-through-a-slice-of-each":
		var beginnings [][]byte
		onResponseChunk = func(_ *request, size int, _ bool) types.Action {
			if body, err := proxywasm.GetHttpResponseBody(0, size); err == nil {
				beginnings = append(beginnings, body[:min(len(body), 8)])
			}
			return types.ActionContinue
		}
	case "leak-the-headers-of-refused-requests":
		open := map[uint32][][2]string{}
		onRequest = func(r *request) { open[r.id], _ = proxywasm.GetHttpRequestHeaders() }
		onLogin = func(r *request) { delete(open, r.id) }
	case "slow-by-compiling-a-regexp-each-time":
		pattern := strings.Repeat(`(?i)union\s+select.{1,100}from|`, 100) + "<script"
		onRequest = func(r *request) { proxywasm.LogDebugf("%t", regexp.MustCompile(pattern).MatchString(r.path)) }
	case "wrong-by-a-shadowed-error":
		userOfToken = func(r *request, token string) string {
			user, expiry, err := parseToken(token)
			if err == nil {
				if err := r.verify(token); err != nil {
					proxywasm.LogDebug(err.Error())
				}
			}
			if err != nil || expiry <= time.Now().Unix() {
				return ""
			}
			return user
		}
	case "wrong-by-one-variable-for-all-requests":
		var user string
		onLogin = func(r *request) { user = r.user }
		onDecision = func(r *request, status string) {
			_ = proxywasm.ReplaceHttpRequestHeader("x-user", user)
			r.applyDecision(status)
		}
	}
}
