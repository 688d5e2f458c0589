package main

import (
	"encoding/json"
	"errors"
	"hash/fnv"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm"
	"github.com/proxy-wasm/proxy-wasm-go-sdk/proxywasm/types"
)

type config struct {
	Users                               []struct{ Name, Key string }
	Public                              []string
	TokenSecret, Admin, Orders, Cluster string
}

type request struct {
	types.DefaultHttpContext
	id         uint32
	config     *config
	path, user string
	isOrder    bool
	bodySize   int
}

var requestsSinceTick int

// These are the steps that a release can replace.
var (
	onConfigure     = func([]byte) {}
	onTick          = func() { proxywasm.LogDebugf("%d requests", requestsSinceTick) }
	onRequest       = func(*request) {}
	userOfToken     = (*request).userOfValidToken
	refusal         = func(uint32) []byte { return []byte("refused\n") }
	onLogin         = func(*request) {}
	onDecision      = (*request).applyDecision
	onOrder         = func(body []byte, order map[string]any) {}
	onResponse      = func(*request) {}
	onResponseChunk = func(*request, int, bool) types.Action { return types.ActionContinue }
	onEnd           = func(*request) {}
)

func (r *request) check(hasNoBody bool) types.Action {
	r.path = header(":path")
	onRequest(r)
	_ = proxywasm.RemoveHttpRequestHeader("x-user")
	if slices.ContainsFunc(r.config.Public, func(it string) bool { return strings.HasPrefix(r.path, it) }) {
		return types.ActionContinue
	}
	if key := header("x-api-key"); key != "" {
		r.user = r.userOfKey(key)
	} else if token, found := strings.CutPrefix(header("authorization"), "Bearer "); found {
		r.user = userOfToken(r, token)
	}
	if r.user == "" {
		return refuse(401)
	}
	_ = proxywasm.ReplaceHttpRequestHeader("x-user", r.user)
	onLogin(r)
	if strings.HasPrefix(r.path, r.config.Admin) {
		if r.call("/decide/"+r.user, func(status string) { onDecision(r, status) }) != nil {
			return refuse(403)
		}
		return types.ActionPause
	}
	r.isOrder = r.path == r.config.Orders && !hasNoBody
	return types.ActionContinue
}

func (r *request) userOfKey(key string) string {
	for _, user := range r.config.Users {
		if user.Key == key {
			return user.Name
		}
	}
	return ""
}

func (r *request) userOfValidToken(token string) string {
	user, expiry, err := parseToken(token)
	if err != nil || r.verify(token) != nil || expiry <= time.Now().Unix() {
		return ""
	}
	return user
}

func parseToken(token string) (user string, expiry int64, err error) {
	parts := strings.Split(token, ".")
	if len(parts) != 3 {
		return "", 0, errors.New("a token has three parts")
	}
	expiry, err = strconv.ParseInt(parts[1], 10, 64)
	return parts[0], expiry, err
}

// FNV-1a stands for a real signature, which a trial cannot make either.
func (r *request) verify(token string) error {
	end, hash := strings.LastIndex(token, "."), fnv.New64a()
	hash.Write([]byte(r.config.TokenSecret + token[:end]))
	if token[end+1:] != strconv.FormatUint(hash.Sum64(), 16) {
		return errors.New("the signature is wrong")
	}
	return nil
}

// A call that was reset has the empty status.
func (r *request) call(path string, onAnswer func(status string)) error {
	headers := [][2]string{{":method", "GET"}, {":path", path}, {":authority", "decider"}}
	_, err := proxywasm.DispatchHttpCall(r.config.Cluster, headers, nil, nil, 1000, func(count, _, _ int) {
		var answer [][2]string
		if count > 0 {
			answer, _ = proxywasm.GetHttpCallResponseHeaders()
		}
		status := ""
		for _, pair := range answer {
			if pair[0] == ":status" {
				status = pair[1]
			}
		}
		onAnswer(status)
	})
	return err
}

func (r *request) applyDecision(status string) {
	if status == "200" {
		_ = proxywasm.ResumeHttpRequest()
	} else {
		refuse(403)
	}
}

func (r *request) checkOrder() types.Action {
	if !r.isOrder {
		return types.ActionContinue
	}
	body, _ := proxywasm.GetHttpRequestBody(0, r.bodySize)
	var order map[string]any
	_ = json.Unmarshal(body, &order)
	onOrder(body, order)
	if quantity, _ := order["quantity"].(float64); quantity < 1 {
		return refuse(400)
	}
	return types.ActionContinue
}

func header(name string) string {
	value, _ := proxywasm.GetHttpRequestHeader(name)
	return value
}

func refuse(status uint32) types.Action {
	_ = proxywasm.SendHttpResponse(status, nil, refusal(status), -1)
	return types.ActionPause
}
