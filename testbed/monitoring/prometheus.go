package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"time"
)

// loopback ignores proxy variables.
var loopback = &http.Client{Transport: &http.Transport{}, Timeout: 10 * time.Second}

// prometheus is the host:port of a running one.
type prometheus string

func (p prometheus) get(ctx context.Context, route string, data any) error {
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+string(p)+"/api/v1/"+route, nil)
	if err != nil {
		return err
	}
	response, err := loopback.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer := struct {
		Error string
		Data  any
	}{Data: data}
	if err := json.NewDecoder(response.Body).Decode(&answer); err != nil || answer.Error != "" {
		return errors.Join(fmt.Errorf("%s: %s", response.Status, answer.Error), err)
	}
	return nil
}

// finds checks that each query is accepted and has a result. A wrong label would give none.
func (p prometheus) finds(ctx context.Context, queries ...string) (problems error) {
	for _, query := range queries {
		var data struct{ Result []any }
		err := p.get(ctx, "query?query="+url.QueryEscape(query), &data)
		if err == nil && len(data.Result) == 0 {
			err = errors.New("no data")
		}
		if err != nil {
			problems = errors.Join(problems, fmt.Errorf("%s: %w", query, err))
		}
	}
	return problems
}

// alerts checks that every rule has been evaluated, and that the critical alerts that are pending or firing have just these summaries.
func (p prometheus) alerts(ctx context.Context, summaries ...string) error {
	var data struct {
		Groups []struct {
			Rules []struct {
				Name, Health, LastError string
				Labels                  struct{ Severity string }
				Alerts                  []struct{ Annotations struct{ Summary string } }
			}
		}
	}
	if err := p.get(ctx, "rules", &data); err != nil {
		return err
	}
	if len(data.Groups) == 0 {
		return errors.New("no rule is loaded")
	}
	var active []string
	for _, group := range data.Groups {
		for _, rule := range group.Rules {
			if rule.Health != "ok" {
				return fmt.Errorf("the health of %s is %s: %s", rule.Name, rule.Health, rule.LastError)
			}
			// A warning may be right about the machine that runs this, as when its disk is slow.
			for _, alert := range rule.Alerts {
				if rule.Labels.Severity == "critical" {
					active = append(active, alert.Annotations.Summary)
				}
			}
		}
	}
	slices.Sort(active)
	slices.Sort(summaries)
	if !slices.Equal(active, summaries) {
		return fmt.Errorf("the critical alerts are %q, not %q", active, summaries)
	}
	return nil
}
